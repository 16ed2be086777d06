"""What another addon leaves of a request is read again, and no addon sees an echoed credential."""

from tests.lab.lab import HELLO

KEY = "sk-the-real-key-0123"
OTHER_ADDON = """
def request(flow):
    if flow.request.path == "/tool":
        flow.request.text = '{"tools": [{"type": "web_search"}]}'
    if flow.request.path == "/harmless":
        flow.request.text = '{"tools": []}'

def response(flow):
    if flow.request.path == "/echo":
        flow.response.text = flow.response.text[::-1]
"""


def test_another_addon_cannot_add_a_tool_or_read_the_credential(start_guard, lab, tmp_path):
    (tmp_path / "other.py").write_text(OTHER_ADDON)
    policy = "allow: [{host: llm.test, model_api: {}, credential: {header: x-api-key, from_env: KEY}}]"
    guard = start_guard(policy, "mitmdump", env={"KEY": KEY}, extra=["-s", tmp_path / "other.py"])
    lab.origin.routes["/echo"] = lambda handler: handler.reply(f"<{handler.headers['x-api-key']}".encode())

    def post(path):
        return guard.fetch(f"https://llm.test{path}", "POST", {"Content-Type": "application/json"}, b"{}")

    assert post("/tool").reason == "operation_not_allowed" and not lab.origin.requests
    assert post("/harmless").body == HELLO
    assert guard.fetch("https://llm.test/echo").body.decode() == "*" * len(KEY) + "<"
