"""Another addon, beside the guard. It notes each hook in HOOKS_FILE, and does what a request's path asks."""

import asyncio
import json
import os
from pathlib import Path

from mitmproxy import ctx, http
from mitmproxy.connection import Server
from mitmproxy.proxy import commands, server

flows = {}


def note(hook, flow):
    entry = {
        "hook": hook,
        "host": flow.request.host,
        "path": flow.request.path,
        "state": repr(flow.get_state()),
    }
    entry["record"] = flow.metadata["egressguard"]
    entry["status"] = flow.response and flow.response.status_code
    entry["sizes"] = [
        len(m.raw_content) if m and m.raw_content else None for m in (flow.request, flow.response)
    ]
    with Path(os.environ["HOOKS_FILE"]).open("a") as file:
        print(json.dumps(entry), file=file)


def client_connected(client):
    client.error = "blocked" if client.peername[0] == "127.0.0.66" else None
    client.peername = ("10.1.2.3", 1)


def server_connect(data):
    data.server.error = None


def http_connect(flow):
    note("http_connect", flow)
    flow.response = None
    if flow.request.host == "moved.test":
        flow.request.host = "bad.test"
    elif flow.request.host == "blocked.test":
        flow.response = http.Response.make(451, b"not today")
    elif flow.request.host == "bad.test":
        flow.request.host = "a.test"


def http_connected(flow):
    note("http_connected", flow)


def http_connect_error(flow):
    note("http_connect_error", flow)


def requestheaders(flow):
    note("requestheaders", flow)
    if flow.request.path.endswith("/upper"):
        flow.request.stream = bytes.upper


async def request(flow):
    note("request", flow)
    flows[flow.request.path] = flow
    request, (action, _, value) = flow.request, flow.request.path.rpartition("/")[2].partition("=")
    if action == "host":
        request.host = value
    elif action == "path":
        request.path = f"/{value}"
    elif action == "method":
        request.method = value
    elif action == "body":
        request.content = value.encode() * 3
    elif action == "split":
        request.headers["x-note"] = "a\r\nHost: bad.test"
    elif action == "kill":
        flow.kill()
    elif action == "raise":
        flow.response = None
        raise RuntimeError("a careless addon")
    elif action == "answer":
        flow.response = http.Response.make(418, b"from the addon")
    elif action == "replay":
        again = flows[f"/pub/{value}"].copy()
        again.request.host = request.headers["x-replay-to"]
        ctx.master.commands.call("replay.client", [again])
    elif action == "dial":
        flow.response = http.Response.make(200, await dial_as_mitmproxy(value))


async def dial_as_mitmproxy(address):
    """What any of mitmproxy's own layers would do to reach a server."""

    class Handler(server.ConnectionHandler):
        def __init__(self):
            self.outcome = asyncio.Future()

        async def handle_hook(self, hook):
            pass

        async def server_event(self, event):
            self.outcome.set_result(event.reply)

    handler = Handler()
    await handler.open_connection(commands.OpenConnection(Server(address=(address, 80))))
    return await handler.outcome


def responseheaders(flow):
    note("responseheaders", flow)


def response(flow):
    note("response", flow)
    if flow.request.path.endswith("/rewrite"):
        flow.response.status_code, flow.response.text = 200, "rewritten"


def error(flow):
    note("error", flow)
