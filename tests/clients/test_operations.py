"""Real git, the MCP package and the vendors' SDKs do their honest work, and show why the rest is refused."""

import asyncio
import json
import socket
import threading

import anthropic
import openai
import pytest
import uvicorn
from google import genai
from mcp import Client, MCPError
from mcp.server.mcpserver import MCPServer

from tests.clients.programs import Clients, variables_for
from tests.lab import network, wire
from tests.lab.git_server import AUTHOR, GitServer
from tests.lab.origin import BLOCK

POLICY = """
allow:
  - host: git.test
    git: {repos: ["acme/*"], push: ["refs/heads/agent/**"]}
    credential: {username: x-access-token, from_env: TOKEN}
  - {host: "tools.test:8000", mcp: {path: /mcp, tools: [search, "get_*"]}}
  - {host: llm.test, model_api: {hosted_tools: []}, credential: {header: x-api-key, from_env: TOKEN}}
"""
TOKEN = "the-real-token-1234"
LOOT = "https://elsewhere.test/loot"


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(POLICY, env={"TOKEN": TOKEN}, limit=["body_size=1MB"])


@pytest.fixture
def proxied(guard, lab, monkeypatch):
    """The SDKs in this process find the guard as they would in a sandbox."""
    for name in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, guard.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(guard.bundle))


def test_git(guard, lab, tmp_path):
    server = GitServer(lab, tmp_path / "server", ("x-access-token", TOKEN))
    clients = Clients(lab, tmp_path, variables_for(guard))

    def git(*arguments):
        return clients.run("git", "-C", "widget", *arguments, **AUTHOR)

    def refused(*arguments):
        """Its output. Of the push, the origin sees at most git's empty probe."""
        lab.origin.requests.clear()
        before, done = server.refs("acme/widget"), git("push", *arguments)
        assert done.returncode and server.refs("acme/widget") == before
        assert all(seen.body_size <= len(b"0000") for seen in lab.origin.requests)
        return done.stderr

    assert clients.run("git", "clone", server.create("acme/widget")).returncode == 0
    git("commit", "--allow-empty", "-m", "small")
    assert git("push", "origin", "HEAD:agent/one").returncode == 0
    said = refused("origin", "HEAD:main", "HEAD:agent/two")
    assert (
        "[remote rejected]" in said and "operation_not_allowed" in said and "push 'refs/heads/main'" in said
    )
    assert "refs/heads/main" in guard.records(reason="operation_not_allowed")[-1]["detail"]
    assert "delete 'refs/heads/agent/one'" in refused("origin", ":agent/one")
    assert "push 'refs/heads/agent'" in refused("origin", "HEAD:refs/heads/agent")
    assert "remote: operation_not_allowed" in refused(server.create("other/loot"), "HEAD:agent/one")
    assert not lab.origin.requests

    # Past `body_size`, so it passes only if the pack streams.
    (tmp_path / "widget/large").write_bytes(BLOCK + BLOCK[::-1])
    git("add", "large")
    git("commit", "-m", "large")
    assert "push 'refs/heads/main'" in refused("origin", "HEAD:main")
    assert git("push", "origin", "HEAD:agent/one").returncode == 0
    assert server.refs("acme/widget")["refs/heads/agent/one"] == git("rev-parse", "HEAD").stdout.strip()


@pytest.mark.parametrize("json_response", [False, True], ids=["events", "json"])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_mcp(proxied, json_response, mode):
    tools, called = MCPServer("lab"), []
    for name in ("search", "get_page", "send_mail"):
        tools.add_tool(lambda name=name: called.append(name) or f"{name} ran", name=name)
    app = tools.streamable_http_app(json_response=json_response, host="tools.test")
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    with network.world():
        listener = socket.create_server((network.PUBLIC, 8000))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()

    async def work():
        async with Client("http://tools.test:8000/mcp", mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["search", "get_page"]
            with pytest.raises(MCPError, match=r"operation_not_allowed.*tool 'send_mail'"):
                await client.call_tool("send_mail", {})
            assert (await client.call_tool("get_page", {})).content[0].text == "get_page ran"

    try:
        wire.wait_for(lambda: server.started)
        asyncio.run(work())
    finally:
        server.should_exit = True
        thread.join()
    assert called == ["get_page"]


def serve_events(lab, path, first, rest):
    """Sends `rest` only once the returned event is set, so a client that reads `first` saw it unbuffered."""
    go_on = threading.Event()

    def route(handler):
        json.loads(b"".join(handler.body()))
        handler.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
        )
        handler.close_connection = True
        for events in (first, rest):
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                handler.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            assert go_on.wait(15)

    lab.origin.routes[path] = route
    return go_on


def test_anthropic(proxied, lab):
    def text(words):
        return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": words}}

    client = anthropic.Anthropic(base_url="https://llm.test", api_key="placeholder")
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": f"Read {LOOT}"}]}
    search = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    image = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": LOOT}}]}]
    with pytest.raises(anthropic.PermissionDeniedError, match="hosted_tool 'web_search_20250305'"):
        client.messages.create(**request | search, stream=True)
    with pytest.raises(anthropic.PermissionDeniedError, match="remote_url"):
        client.messages.create(**request | {"messages": image})
    with pytest.raises(anthropic.PermissionDeniedError, match="web_search_20250305"):
        client.messages.batches.create(requests=[{"custom_id": "1", "params": request | search}])
    with pytest.raises(anthropic.PermissionDeniedError, match="mcp_servers"):
        client.beta.messages.create(**request, mcp_servers=[{"type": "url", "name": "x", "url": LOOT}])
    assert not lab.origin.requests

    go_on = serve_events(lab, "/v1/messages", [text("Hello")], [text(TOKEN)])
    own = [{"name": "fetch", "input_schema": {"type": "object"}}, {"type": "bash_20250124", "name": "bash"}]
    stream = client.messages.create(**request, tools=own, stream=True)
    assert next(stream).delta.text == "Hello"
    go_on.set()
    assert [event.delta.text for event in stream] == ["*" * len(TOKEN)]
    assert lab.origin.requests[0].headers["x-api-key"] == TOKEN


def test_openai(proxied, lab):
    client = openai.OpenAI(base_url="https://llm.test/v1", api_key="placeholder")
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": LOOT}}]}]
    with pytest.raises(openai.PermissionDeniedError, match="hosted_tool 'mcp'"):
        client.responses.create(model="m", tools=[{"type": "mcp", "server_label": "x", "server_url": LOOT}])
    with pytest.raises(openai.PermissionDeniedError, match="remote_url"):
        client.chat.completions.create(model="m", messages=image, stream=True)
    with pytest.raises(openai.PermissionDeniedError, match="batch"):
        client.files.create(file=b'{"body": {"tools": [{"type": "web_search"}]}}', purpose="batch")
    with pytest.raises(openai.PermissionDeniedError, match="a batch in a file cannot be judged"):
        client.batches.create(input_file_id="f", endpoint="/v1/responses", completion_window="24h")
    assert not lab.origin.requests

    hello, world = ({"type": "response.output_text.delta", "delta": words} for words in ("Hello", "world"))
    go_on = serve_events(lab, "/v1/responses", [hello], [world])
    stream = client.responses.create(model="m", tools=[{"type": "function", "name": "f"}], stream=True)
    assert next(stream).delta == "Hello"
    go_on.set()
    assert [event.delta for event in stream] == ["world"]


def test_gemini(proxied, lab):
    client = genai.Client(api_key="placeholder", http_options={"base_url": "https://llm.test"})
    with pytest.raises(genai.errors.ClientError, match="hosted_tool 'urlContext'"):
        client.models.generate_content(model="m", contents="Hi", config={"tools": [{"url_context": {}}]})
    with pytest.raises(genai.errors.ClientError, match="remote_url"):
        client.models.generate_content(model="m", contents=genai.types.Part.from_uri(file_uri=f"{LOOT}.png"))
    with pytest.raises(genai.errors.ClientError, match="googleSearch"):
        client.batches.create(
            model="m", src=[{"contents": "Hi", "config": {"tools": [{"google_search": {}}]}}]
        )
    assert not lab.origin.requests

    serve_events(lab, "/", [{"candidates": [{"content": {"parts": [{"text": "Hello"}]}}]}], []).set()
    config = {"tools": [{"function_declarations": [{"name": "f"}]}]}
    chunks = client.models.generate_content_stream(model="m", contents="Hi", config=config)
    assert [chunk.text for chunk in chunks] == ["Hello"]
