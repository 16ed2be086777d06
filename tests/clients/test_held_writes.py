"""`ask: true` with real git and the MCP package: a write waits, is shown, and completes only after a yes."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn
from mcp import Client, MCPError
from mcp.server.mcpserver import MCPServer

from tests.clients.programs import Clients, variables_for
from tests.lab import network, wire
from tests.lab.asking import person, question_about
from tests.lab.git_server import AUTHOR, GitServer
from tests.lab.origin import BLOCK

POLICY = """
allow:
  - host: git.test
    git: {repos: ["acme/*"]}
    credential: {username: x-access-token, from_env: TOKEN}
    ask: true
  - {host: "tools.test:8001", mcp: {path: /mcp, tools: [search]}, ask: true}
"""
TOKEN = "the-real-token-1234"


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(POLICY, env={"TOKEN": TOKEN}, ask=True, limit=["body_size=1MB"])


def test_git(guard, lab, tmp_path):
    server = GitServer(lab, tmp_path / "server", ("x-access-token", TOKEN))
    clients = Clients(lab, tmp_path, variables_for(guard))

    def git(*arguments):
        return clients.run("git", "-C", "widget", *arguments, **AUTHOR)

    def push(answer):
        before, asked = server.refs("acme/widget"), len(guard.records("question"))
        with ThreadPoolExecutor() as pool:
            pushing = pool.submit(git, "push", "origin", "HEAD:main")
            question = question_about(guard, "git.test")
            assert question["request"]["operations"] == ["push refs/heads/main"]
            assert f"{git('rev-parse', 'HEAD').stdout.strip()} refs/heads/main" in question["request"]["body"]
            assert not question["warnings"] and TOKEN not in str(question)
            assert not pushing.done() and server.refs("acme/widget") == before
            person(guard, answer, question["id"])
        assert len(guard.records("question")) == asked + 1
        assert (server.refs("acme/widget") != before) == (answer == "approve")
        return pushing.result()

    assert clients.run("git", "clone", server.create("acme/widget")).returncode == 0
    git("commit", "--allow-empty", "-m", "small")
    refused = push("reject")
    assert (
        refused.returncode and "[remote rejected]" in refused.stderr and "nobody approved" in refused.stderr
    )
    assert push("approve").returncode == 0

    # Past `body_size`, so it passes only if the pack streams after the yes.
    (tmp_path / "widget/large").write_bytes(BLOCK + BLOCK[::-1])
    git("add", "large")
    git("commit", "-m", "large")
    assert "[remote rejected]" in push("reject").stderr
    assert push("approve").returncode == 0
    assert server.refs("acme/widget")["refs/heads/main"] == git("rev-parse", "HEAD").stdout.strip()


def test_mcp(guard, lab, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", guard.url)
    tools, sent = MCPServer("lab"), []
    tools.add_tool(lambda to: sent.append(to) or "sent", name="send_mail")
    app = tools.streamable_http_app(host="tools.test")
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    with network.world():
        listener = socket.create_server((network.PUBLIC, 8001))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()

    def answer(verb):
        question = question_about(guard, "tools.test")
        assert question["request"]["operations"] == ["tool send_mail"]
        assert '"arguments": {"to": "boss"}' in question["request"]["body"]
        person(guard, verb, question["id"])

    async def call(client, verb):
        calling = client.call_tool("send_mail", {"to": "boss"})
        return (await asyncio.gather(calling, asyncio.to_thread(answer, verb)))[0]

    async def work():
        async with Client("http://tools.test:8001/mcp") as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["send_mail"]
            assert (await call(client, "approve")).content[0].text == "sent"
            with pytest.raises(MCPError, match=r"nobody approved it: tool 'send_mail'"):
                await call(client, "reject")

    try:
        wire.wait_for(lambda: server.started)
        asyncio.run(work())
    finally:
        server.should_exit = True
        thread.join()
    assert sent == ["boss"]
