"""The reader of model requests, checked against every endpoint and field of the vendors' SDKs.

A failure after an upgrade of an SDK names a new place. Teach the reader about it or, if the provider neither
runs nor fetches anything there, add it to one of the lists below with the reason.
"""

import re
from functools import cache, reduce

import pytest
from typing_extensions import is_typeddict

from egressguard.decrypt.operations.model_api import ModelApiReader
from tests.authoring.test_presets import passes, policy_of
from tests.decrypt.sdk_requests import endpoints, fields, places, renamed_gemini_fields, type_names
from tests.decrypt.test_operations import UNREADABLE, URL, outcome, start

# The parts of the APIs that may be written to. Each answers a prompt, or stores data or settings.
PASSING_SERVICES = {
    "anthropic": "compliance files memory_stores messages skills user_profiles",
    "openai": """audio batches chat completions content_provenance_checks conversations decisions embeddings
        files images moderations projects responses skills uploads vector_stores videos""",
    "gemini": """ID batchPredictionJobs batches cachedContents decisions fileSearchStores files interactions
        models tunedModels voices""",
}
STRICT_PRESETS = {
    "anthropic": (
        "api.anthropic.com",
        "messages messages/batches messages/batches/ID/cancel messages/count_tokens",
    ),
    "openai": (
        "api.openai.com",
        """chat/completions completions embeddings moderations responses responses/ID/cancel responses/compact
        responses/input_tokens""",
    ),
    "gemini": (
        "generativelanguage.googleapis.com",
        """batches/ID:cancel cachedContents interactions interactions/ID/cancel models/ID
        models/ID:asyncBatchEmbedContent models/ID:batchEmbedContents models/ID:batchGenerateContent
        models/ID:computeTokens models/ID:countTokens models/ID:embedContent models/ID:generateContent
        models/ID:predict models/ID:predictLongRunning models/ID:streamGenerateContent""",
    ),
}
# The tools that the client runs. `shell` is one unless it names a container.
CLIENT_TOOLS = """apply_patch bash_20241022 bash_20250124 browser_toolset_20260801 computer computer_20241022
    computer_20250124 computer_20251124 computer_toolset_20260801 computer_use computer_use_preview custom
    function local_shell memory_20250818 namespace shell text_editor_20241022 text_editor_20250124
    text_editor_20250429 text_editor_20250728 wait_20261101"""
GEMINI_CLIENT_TOOLS = {"function_declarations", "computer_use"}

# Each pattern is searched for in the path of a place.
HARMLESS_URLS = {
    r"\.(annotations|citations)\b|\.grounding_metadata\.": "the sources of an earlier answer",
    r"\[(web_search_call|url_context_call|code_interpreter_call)\]\.": "what a hosted tool did earlier",
    r"\[(web_search|web_fetch|url_context|google_maps)_result\]\.": "what a hosted tool found earlier",
    r"\[browser_state\]\.": "the state of the client's own browser",
    r"\.removed_tools\[": "a tool is switched off",
    r"^input$|_call_output\]\.output$": "plain text; the description is about the list that may stand here",
    r"^(src|config\.dest)$": "the SDK sends these as inputConfig and outputUriPrefix, which are refused",
    r"^known_speaker_references$": "it takes only data: URLs",
    r"^user_profile_id$": "an ID that is sent as a header",
}
HARMLESS_TOOLS = {
    r"\.(removed_tools|remove)\[": "a tool is switched off",
    r"\btool_choice\b|\.tool_config$": "it chooses among the tools that the request defines",
    r"\.caller\[|\.agent$|\.tool_(calls?|response)\b|\.usage_metadata\.": "a record of an earlier turn",
    r"\[(mcp_tool|mcp_toolset|tool)_reference\]$": "the name of a tool that the request defines",
    r"\[tool_(addition|removal|definition)\]$": "a wrapper, whose fields are places of their own",
    r"^(requests\.params\.)?container\b": "it does nothing without the hosted tool that runs code",
    r"\[local\]\.skills$": "the client's own shell loads them",
    r"^multi_agent$": "more agents work on the request, with the tools that it defines",
}
NOT_THE_CALLERS_DATA = {
    r"\.(language_auto|video_metadata)$|\[fallback\]\.trigger$": "the provider defines the keys",
    r"^tool_choice\[allowed_tools\]\.tools$": "these are tools",
    r"^response_format$": "a JSON schema, whose names of properties pass",
    r"\.(evaluation|reward)_config\.": "a setting of a tuning job on Vertex AI",
}


def read(body, path="/v1/messages"):
    return outcome(start(ModelApiReader, path), body, 1 << 20)


def passing_endpoints(sdk):
    return [each for each in endpoints() if each.sdk == sdk and not read(b"", each.path)]


@cache
def all_places():
    roots = (dict.fromkeys(each.takes for each in passing_endpoints(sdk)) for sdk in PASSING_SERVICES)
    return [place for of_sdk in roots for place in places(filter(None, of_sdk))]


def tool_places():
    """Each place that takes one of the types of tool, with that type's name."""
    typed = [(p, name) for p in all_places() if is_typeddict(p.holds) for name in type_names(p.holds)]
    tools = {name for place, name in typed if place.key == "tools"}
    return [(place, name) for place, name in typed if name in tools]


def assert_reviewed(found, reasons):
    paths = set(map(str, found))
    assert {path for path in paths if not any(re.search(each, path) for each in reasons)} == set()
    assert [each for each in reasons if not any(re.search(each, path) for path in paths)] == []


@pytest.mark.parametrize("sdk", PASSING_SERVICES)
def test_each_part_of_an_api_is_refused_or_reviewed(sdk):
    services = {re.search(r"/v1\w*/(\w+)", each.path)[1] for each in passing_endpoints(sdk)}
    assert services == set(PASSING_SERVICES[sdk].split())


@pytest.mark.parametrize("sdk", STRICT_PRESETS)
def test_a_strict_preset_allows_only_reviewed_endpoints(sdk):
    policy, (host, reviewed) = policy_of(f"{sdk}-strict"), STRICT_PRESETS[sdk]
    paths = {each.path for each in endpoints() if each.sdk == sdk}
    allowed = {path.split("/", 2)[2] for path in paths if passes(policy, f"POST https://{host}{path}")}
    assert allowed == set(reviewed.split())


def test_each_field_that_can_hold_a_url_is_caught():
    fields_for_urls = [
        place
        for place in all_places()
        if place.holds is str
        and (
            re.search(r"ur[il](?!t)|endpoint|link|href|host|domain", place.key)
            or re.search(r"\bUR[IL]s?\b|gs://", place.description)
        )
    ]
    assert len(fields_for_urls) > 100
    assert_reviewed([place for place in fields_for_urls if not read(place.request(URL))], HARMLESS_URLS)


def test_a_url_is_still_caught_where_the_gemini_sdk_moves_it():
    paths = [path for path in renamed_gemini_fields() if re.search("Ur[il]|^ur[il]|hook|Topic", path[-1])]
    assert ("parameters", "storageUri") in paths
    for path in paths:
        assert read(reduce(lambda value, key: {key: value}, reversed(path), URL)), path


def test_each_field_that_can_hold_a_hosted_tool_is_caught():
    hosted = [(place, name) for place, name in tool_places() if name not in CLIENT_TOOLS.split()]
    # A field may also have a loose type, so its name counts too.
    hosted += [
        (place, "web_search")
        for place in all_places()
        if place.holds is not str
        and re.search("tool|mcp|agent|skill|hook|callback|plugin|connector|container", place.key)
    ]
    assert len(hosted) > 100
    assert_reviewed(
        [place for place, name in hosted if not read(place.request({"type": name}))], HARMLESS_TOOLS
    )


def test_each_of_geminis_tools_without_a_type_is_caught_wherever_it_can_stand():
    holders = [place for place in all_places() if getattr(place.holds, "__name__", "") == "ToolDict"]
    assert holders
    for place in holders:
        assert {
            key for key in fields(place.holds) if not read(place.request({key: {}}))
        } == GEMINI_CLIENT_TOOLS


def test_a_tool_that_the_client_runs_passes_wherever_it_can_stand():
    own = [(place, name) for place, name in tool_places() if name in CLIENT_TOOLS.split()]
    assert {name for _, name in own} == set(CLIENT_TOOLS.split())
    assert [str(place) for place, name in own if read(place.request({"type": name}))] == []


def test_the_callers_own_data_may_have_any_keys():
    free = [place for place in all_places() if place.holds is dict and not read(place.request({}))]
    data = {"url": URL, "tools": ["hammer"]}
    assert_reviewed([place for place in free if read(place.request(data))], NOT_THE_CALLERS_DATA)


def step(kind, **members):
    return {"input": [{"type": kind, **members}]}


def update(**changes):
    return step("configuration_update", tools=changes)


FUNCTION, SEARCH = {"type": "function", "name": "f"}, {"type": "web_search"}
PICTURE = {"type": "image", "uri": URL}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (step("system_input", added_tools=[{"type": "url_context"}]), ["hosted_tool url_context"]),
        (step("system_input", addedTools={"urlContext": {}}), ["hosted_tool urlContext"]),
        (step("system_input", added_tools=[{"type": "mcp_server", "url": URL}]), ["hosted_tool mcp_server"]),
        (step("system_input", added_tools=[FUNCTION], removed_tools=[{"type": "url_context"}]), []),
        (step("anything", future_tools=[SEARCH]), ["hosted_tool web_search"]),
        (update(replace=[{"reference": SEARCH}]), ["hosted_tool web_search"]),
        (update(add=[{"definition": FUNCTION, "reference": SEARCH}]), ["hosted_tool web_search"]),
        (update(add=[{"definition": FUNCTION}, {"reference": FUNCTION}], remove=[SEARCH]), []),
        (update(add=[{"reference": SEARCH, "name": None}]), ["hosted_tool web_search"]),
        (update(add=[FUNCTION | {"Reference": SEARCH}]), ["hosted_tool web_search"]),
        (update(replace=[]), []),
        (update(add=[{"Reference": SEARCH}]), ["hosted_tool Reference", "hosted_tool web_search"]),
        (update(add=[{"reference": "web_search"}]), UNREADABLE),
        (update(enable=[SEARCH]), UNREADABLE),
        ({"type": "configuration_update", "tools": {"urlContext": {}}}, UNREADABLE),
        (step("function_result", result={"url": URL, "URL": URL, "items": [{"uri": URL}]}), []),
        (step("function_result", result=[PICTURE]), ["remote_url"]),
        (step("function_result", result=PICTURE), ["remote_url"]),
        (step("function_result", result={"Items": [{"Type": "image", "uri": URL}]}), ["remote_url"]),
        (step("function_result", result={}, content=[PICTURE]), ["remote_url"]),
        ({"response_format": {"type": "object", "properties": {"tools": {"type": "array"}}}}, []),
        ({"outputConfig": {"gcsDestination": {"outputUriPrefix": "gs://b/"}}}, ["remote_url"]),
        ({"parameters": {"storageUri": "gs://b/"}}, ["remote_url"]),
        ({"parameters": {"pubsubTopic": "projects/p/topics/t"}}, ["hosted_tool pubsub_topic"]),
    ],
    ids=lambda value: str(value)[-60:],
)
def test_tools_and_urls_in_mid_conversation(body, expected):
    assert read(body) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/interactions/ID/auth_tokens", ["hosted_tool auth_tokens"]),
        ("/v1beta/interactions/a/b/%61uth_tokens/", ["hosted_tool auth_tokens"]),
        ("/v1beta1/projects/p/locations/l/agents", ["hosted_tool agents"]),
        ("/v1/organization/admin_api_keys", ["hosted_tool organization"]),
        ("/v1beta/interactions/ID/cancel", []),
        ("/v1/projects/p/locations/l/publishers/google/models/live-1:generateContent", []),
    ],
)
def test_services_below_other_resources(path, expected):
    assert read(b"", path) == expected
