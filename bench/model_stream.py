"""A model's streamed answer over HTTP/2, as an agent under the built-in profile `claude` receives it."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bench import nginx, processes
from bench.jail import output_of
from bench.results import Row, Target, turns
from bench.stage import HTTP, TLS, Stage, listens, need
from tests.lab import network, wire
from tests.lab.guard import clean_environment

# The native origin has port 443 of the first address.
_HOST, _ADDRESS = "api.anthropic.com", network.MORE_PUBLIC[0]
_BARE, _PROFILE = "no sandbox", "under the profile"
_REQUEST = {"model": "a-model", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
# Each event holds the time at which the origin sent it.
_READER = """
import statistics, sys, time
events = (line for line in sys.stdin if line.startswith("data: ") and line.endswith("\\n"))
delays = [time.monotonic() - float(event[6:]) for event in events]
print(len(delays), statistics.median(delays or [0]) * 1e6)
"""


@contextmanager
def _model(stage: Stage) -> Iterator[None]:
    """nginx speaks HTTP/2 under the vendor's name, and passes on the events of the native origin."""
    folder = stage.new_folder()
    stage.pki.ca.issue_cert(_HOST).private_key_and_cert_chain_pem.write_to_path(pem := folder / "model.pem")
    stage.dns.records[_HOST] = [_ADDRESS]
    server = f"""
        access_log off;
        server {{
            listen {_ADDRESS}:{TLS} ssl; http2 on;
            ssl_certificate {pem}; ssl_certificate_key {pem};
            location / {{
                rewrite ^ /events break; proxy_pass http://{network.PUBLIC}:{HTTP};
                proxy_http_version 1.1; proxy_buffering off;
                proxy_pass_request_body off; proxy_set_header Content-Length "";
            }}
        }}
    """
    with network.world():
        process = subprocess.Popen(nginx.command(folder, 1, server))
    with process:
        try:
            wire.wait_for(lambda: listens((_ADDRESS, TLS)), 20, "the model's origin")
            yield
        finally:
            processes.kill(process.pid)


def model_stream(stage: Stage, rounds: int) -> Iterator[Row]:
    # Nobody notices a millisecond in a model's answer.
    target = Target(_PROFILE, "under", 1000)
    row = Row("model-stream", "Delay of a model's streamed event over HTTP/2", "µs", [target])
    curl = [need("curl", "curl"), "-sN", "--http2", "--max-time", "2", "--json", json.dumps(_REQUEST)]
    reader = [sys.executable, "-c", _READER]
    script = ["sh", "-c", f"{shlex.join(curl)} https://{_HOST}/v1/messages | {shlex.join(reader)}"]
    run = [stage.build.program, "run", "--profile", "claude", "--upstream-ca", stage.pki.file, "--"]
    # With a key, the guard also searches each event for it.
    environment = clean_environment(
        stage.new_folder(), ANTHROPIC_API_KEY="a-key-for-the-benchmark", CURL_CA_BUNDLE=stage.pki.file
    )
    with _model(stage):
        for way in turns((_BARE, _PROFILE), rounds):
            command = script if way == _BARE else [*run, *script]
            count, delay = output_of(command, stage.new_folder(), environment).split()
            row.series(way).add(float(delay), int(count) < 100)
    yield row
