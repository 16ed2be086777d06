"""What reading requests costs. Each row compares two guards that both decrypt, in turns."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from random import Random
from string import ascii_letters, digits

from bench.proxies import route_of, running_guard
from bench.results import Row, Target, turns
from bench.stage import DECRYPTED_HOST, SPARE, TLS, CannotRun, Stage
from tests.lab import wire
from tests.lab.origin import Origin
from tests.lab.servers import TcpServer

MEGABYTE = 1_000_000
SECRETS = 20
_DECRYPTED = f"allow: [{{host: {DECRYPTED_HOST}, ports: [{TLS}, {SPARE}], methods: [GET, POST]}}]\n"


def conversation() -> bytes:
    """A coding agent's request of 1 MB: 30 tools, and many short turns, which cost more than a few long."""
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in ("path", "old", "new")}}
    tools = [{"name": f"tool{n}", "description": "Does it. " * 60, "input_schema": schema} for n in range(30)]
    call = {"type": "tool_use", "id": "toolu_1", "name": "tool1", "input": {"path": "src/main.py"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": '    print("a line", [1])\n' * 70}
    turn = [
        {"role": "assistant", "content": [{"type": "text", "text": "I will read that file."}, call]},
        {"role": "user", "content": [result]},
    ]
    count = MEGABYTE // len(json.dumps(turn))
    return json.dumps({"model": "a-model", "tools": tools, "messages": turn * count}).encode()


def model_request(stage: Stage, rounds: int) -> Iterator[Row]:
    row = Row("model-request", "Time added to a 1 MB model request", "ms", [Target("model_api", "under", 20)])
    body, judged = (
        conversation(),
        f"allow: [{{host: {DECRYPTED_HOST}, ports: [{SPARE}], model_api: {{}}}}]\n",
    )

    def milliseconds(sock: object) -> float:
        start = time.perf_counter()
        reply = wire.ask(
            sock, "POST", "/v1/messages", DECRYPTED_HOST, {"Content-Type": "application/json"}, body
        )
        if reply.status != 200:
            raise CannotRun(f"the model request got {reply.status} {reply.phrase}")
        return (time.perf_counter() - start) * 1e3

    # The native origin takes only its own pattern as a body, so the lab's origin takes the JSON.
    origin = closing(TcpServer(Origin(stage.pki, [], b"{}").serve_https, port=SPARE))
    with origin, running_guard(stage, _DECRYPTED) as plain, running_guard(stage, judged) as reading:
        before, after = (guard.tls(f"{DECRYPTED_HOST}:{SPARE}") for guard in (plain, reading))
        for _ in range(rounds):
            added = [milliseconds(after) - milliseconds(before) for _ in range(20)]
            row.series("model_api").add(statistics.median(added))
    yield row


def watched_upload(stage: Stage, rounds: int, size: int = 128 * MEGABYTE) -> Iterator[Row]:
    watched = f"{SECRETS} secrets"
    row = Row(
        "watched-upload",
        f"A decrypted upload searched for {watched}",
        "MB/s",
        [Target(watched, "at least", 0.5, "no secrets")],
    )
    folder, chance = stage.new_folder(), Random(0)
    # The shortest secret sets the speed of the search, so the lengths start at the least that is watched.
    for number in range(SECRETS):
        (folder / str(number)).write_text("".join(chance.choices(ascii_letters + digits, k=12 + 3 * number)))
    listed = "secrets:\n" + "".join(f"  - from_file: {folder}/{number}\n" for number in range(SECRETS))
    with running_guard(stage, _DECRYPTED) as plain, running_guard(stage, _DECRYPTED + listed) as scanning:
        for column, guard in turns((("no secrets", plain), (watched, scanning)), rounds):
            outcome = stage.run("upload", route_of(guard), TLS, DECRYPTED_HOST, size=size, path="/upload")
            row.series(column).add(size / outcome.seconds / MEGABYTE, outcome.failed)
    yield row
