"""Messages that are small to send and costly to look into, and a policy that looks into them."""

import gzip
import json
from functools import cache

JSON = {"Content-Type": "application/json"}
GZIPPED_JSON = JSON | {"Content-Encoding": "gzip"}
PUSH = {"Content-Type": "application/x-git-receive-pack-request"}
ZSTD = {"Content-Encoding": "zstd"}
KEY = "sk-the-real-key-0123"
ENTRIES = [
    '{host: git.test, git: {push: ["refs/heads/*-*-*-*x", "refs/**/a/**/a/**/b"]}}',
    "{host: mcp.test, mcp: {tools: [search]}}",
    "{host: graphql.test, graphql: {}}",
    "{host: llm.test, model_api: {}}",
    "{host: keyed.test, credential: {from_env: KEY}}",
    "{host: seen.test, inspect: true}",
]
LIST_TOOLS = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).encode()


@cache
def zstd_bomb(gibibytes=8):
    """One frame in which each four bytes stand for 128 KiB of zeros."""

    def block(last):
        return (128 * 1024 << 3 | 2 | last).to_bytes(3, "little") + b"\0"

    return b"\x28\xb5\x2f\xfd\x00\x58" + block(False) * (gibibytes * 8192 - 1) + block(True)


def push(refs):
    lines = (f"{'1' * 40} {'2' * 40} {ref}".encode() for ref in refs)
    return b"".join(b"%04x%s" % (len(line) + 4, line) for line in lines) + b"0000"


DASHES = push(f"refs/heads/{number}{'-' * 1000}" for number in range(3))


@cache
def many_values(count=490_000):
    """A few KB of gzip. It is a request that `model_api` allows, and slow to read."""
    return gzip.compress(b'{"messages":[' + b"{}," * count + b"{}]}")


@cache
def tool_listing(count):
    return gzip.compress(b'{"id":1,"result":{"tools":[' + b'{"name":"a"},' * count + b'{"name":"search"}]}}')


def _answer(body, headers):
    def route(handler):
        for _ in handler.body():
            pass
        handler.reply(body(), headers=headers)

    return route


ROUTES = {
    "/bomb": _answer(zstd_bomb, ZSTD),
    "/mcp": _answer(lambda: tool_listing(1_000_000), GZIPPED_JSON),
}
