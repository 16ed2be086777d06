"""A profile's key goes to the endpoint that it was set for, and to no other."""

import pytest

from tests.sandbox.jail_lab import Jail, write

KEY = "sk-for-the-gateway-77a1"
GATEWAY = "https://gateway.wild.test/team"
# Each agent's variables for a gateway and for its key, and the vendor's host.
AGENTS = [
    ("claude", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "api.anthropic.com"),
    ("claude", "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "api.anthropic.com"),
    ("codex", "OPENAI_BASE_URL", "OPENAI_API_KEY", "api.openai.com"),
    ("gemini", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "generativelanguage.googleapis.com"),
    ("aider", "OPENAI_API_BASE", "OPENAI_API_KEY", "api.openai.com"),
    ("aider", "ANTHROPIC_API_BASE", "ANTHROPIC_API_KEY", "api.anthropic.com"),
    ("aider", "GEMINI_API_BASE", "GEMINI_API_KEY", "generativelanguage.googleapis.com"),
]


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path) as jail:
        yield jail


@pytest.mark.parametrize(("agent", "url", "key", "vendor"), AGENTS)
def test_a_gateway_is_followed_and_the_vendor_gets_no_key(jail, lab, agent, url, key, vendor):
    jail.environment |= {url: GATEWAY, key: KEY}
    script = f"""test ${key} != {KEY}; for url in ${url}/v1/models https://{vendor}/v1/models \\
        https://gateway.wild.test/other-team https://other.wild.test/team; do curl -s $url || true; done"""
    flags = (f"--profile={agent}", "--allow=*.wild.test", f"--upstream-ca={lab.pki.file}")
    assert jail.run(script, *flags) == 0, jail.messages
    got_key = {(seen.headers["Host"], seen.target): KEY in str(seen.headers) for seen in lab.origin.requests}
    assert got_key == {
        ("gateway.wild.test", "/team/v1/models"): True,
        (vendor, "/v1/models"): False,
        ("other.wild.test", "/team"): False,
    }


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"ANTHROPIC_BASE_URL": GATEWAY}, "which the policy does not allow"),
        ({"ANTHROPIC_BASE_URL": GATEWAY, "ANTHROPIC_API_KEY": ""}, "which the policy does not allow"),
        ({"ANTHROPIC_BASE_URL": "https://me:hunter2@api.test/"}, "is not a URL that a key can be sent to"),
        ({"ANTHROPIC_BASE_URL": "api.test"}, "is not a URL that a key can be sent to"),
        ({"ANTHROPIC_BASE_URL": "http://api.test"}, "only for a remote https URL"),
        ({"ANTHROPIC_BASE_URL": "http://localhost:4000"}, "--forward 4000"),
    ],
)
def test_otherwise_the_run_stops(jail, lab, variables, words):
    jail.environment |= {"ANTHROPIC_API_KEY": KEY, **variables}
    assert jail.run("true", "--profile=claude", "--allow=api.test", "--ask", "--report") == 2
    assert words in jail.messages and "hunter2" not in jail.messages


@pytest.mark.parametrize(
    ("agent", "file", "text"),
    [
        ("claude", ".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "%s"}}'),
        ("claude", "project/.claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "%s"}}'),
        ("codex", ".codex/config.toml", 'openai_base_url = "%s"'),
        ("codex", ".codex/config.toml", 'model_provider = "ours"\n[model_providers.ours]\nbase_url = "%s"'),
        ("aider", "project/.aider.conf.yml", "openai-api-base: %s"),
        ("gemini", "project/.env", "\ufeffexport GOOGLE_GEMINI_BASE_URL=%s\r\n"),
    ],
)
def test_a_gateway_in_settings_that_the_jail_lacks_stops_the_run(jail, agent, file, text):
    write(jail.home / file, text % GATEWAY)
    jail.environment |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), KEY)
    assert jail.run("true", f"--profile={agent}") == 2
    assert f"{jail.home / file} sets" in jail.messages


@pytest.mark.parametrize(
    ("agent", "variable", "value", "file"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", "work", "work/settings.json"),
        ("codex", "CODEX_HOME", "work", "work/config.toml"),
        ("aider", "AIDER_ENV_FILE", "work.env", "work.env"),
    ],
)
def test_such_settings_are_found_where_a_variable_has_moved_them(jail, agent, variable, value, file):
    settings = write(jail.home / file, f'ANTHROPIC_BASE_URL = "{GATEWAY}"\nopenai_base_url = "{GATEWAY}"')
    jail.environment |= {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY, variable: str(jail.home / value)}
    assert jail.run("true", f"--profile={agent}") == 2 and f"{settings} sets" in jail.messages


def test_such_settings_are_found_from_a_folder_below(jail):
    settings = write(jail.work / ".env", f"OPENAI_API_BASE={GATEWAY}")
    jail.work = write(jail.work / "src/main.py").parent
    jail.environment["OPENAI_API_KEY"] = KEY
    assert jail.run("true", "--profile=aider") == 2 and f"{settings} sets" in jail.messages


def test_the_vendors_own_url_is_no_gateway(jail, lab):
    write(jail.home / ".codex/config.toml", f'model_provider = "openai"\n# openai_base_url = "{GATEWAY}"')
    jail.environment |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_BASE_URL": "https://api.anthropic.com/"}
    flags = ("--profile=claude", "--profile=codex", f"--upstream-ca={lab.pki.file}")
    assert jail.run("curl -f https://api.openai.com/v1/models", *flags) == 0, jail.messages
    assert KEY in str(lab.origin.requests[0].headers)


@pytest.mark.parametrize("paths", ["/**", "/team/v1/**, /other-team/**"])
def test_the_entrys_own_paths_take_the_key_no_further_than_its_url(jail, lab, paths):
    policy = f"allow: [{{host: gateway.wild.test, paths: [{paths}]}}]"
    write(jail.home / ".config/egressguard/policy.yaml", policy)
    jail.environment |= {"ANTHROPIC_BASE_URL": GATEWAY, "ANTHROPIC_API_KEY": KEY}
    script = "curl -s $ANTHROPIC_BASE_URL/v1/models https://gateway.wild.test/other-team/x"
    flags = ("--profile=claude", "--report", f"--upstream-ca={lab.pki.file}")
    assert jail.run(script, *flags) == 0, jail.messages
    assert [seen.target for seen in lab.origin.requests if KEY in str(seen.headers)] == ["/team/v1/models"]


def test_two_endpoints_on_one_host_may_share_a_key_but_never_get_each_others(jail, lab):
    jail.environment |= {"OPENAI_API_BASE": f"{GATEWAY}/openai", "OPENAI_API_KEY": KEY}
    jail.environment |= {"ANTHROPIC_API_BASE": f"{GATEWAY}/other", "ANTHROPIC_API_KEY": "sk-another-key"}
    flags = ("--profile=aider", "--allow=gateway.wild.test", f"--upstream-ca={lab.pki.file}")
    script = "curl $OPENAI_API_BASE/x $ANTHROPIC_API_BASE/x"
    assert jail.run(script, *flags) == 2 and "different endpoints" in jail.messages

    jail.environment["ANTHROPIC_API_KEY"] = KEY
    assert jail.run(script, *flags) == 0, jail.messages
    openai, anthropic = lab.origin.requests
    assert (openai.headers["Authorization"], anthropic.headers["x-api-key"]) == (f"Bearer {KEY}", KEY)
