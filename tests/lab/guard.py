"""A real guard process in the lab, under `egressguard serve` or a stock mitmdump."""

import json
import os
import select
import signal
import ssl
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from egressguard.jail.kernel import hold_process
from tests.lab import network, wire

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
CARRIERS = ("serve", "mitmdump")


def clean_environment(home, **more):
    """Nothing of the caller's: no proxy, trust or configuration."""
    path = f"{BIN}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(home), "LANG": "C.UTF-8", **{k: str(v) for k, v in more.items()}}


class Guard:
    """`flags` are those of `serve`, as keywords: limit=["idle_timeout=1s"], no_why=True."""

    def __init__(self, lab, folder, policy, carrier="serve", *, env=None, wrapper=(), extra=(), **flags):
        self.lab = lab
        self.folder = folder
        self.carrier = carrier
        self.port = network.free_port()
        self.admin_port = network.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.policy_file = flags.pop("policy_file", folder / "policy" / "policy.yaml")
        self.program = flags.pop("program", BIN / "egressguard")
        self.script = flags.pop("script", ROOT / "addons" / "guard.py")
        # With default_address=True, it is told no address to listen on.
        self._default_address = flags.pop("default_address", False)
        if self._default_address and carrier == "serve":
            self.port, self.url = 3128, "http://127.0.0.1:3128"
        self.flags = {
            "policy": self.policy_file,
            "log": folder / "log" / "decisions.jsonl",
            "admin": f"127.0.0.1:{self.admin_port}",
            "state": folder / "state",
            "upstream_ca": lab.pki.file,
        } | flags
        if carrier == "serve":
            self.flags.setdefault("workers", os.environ.get("LAB_WORKERS"))
        self.log_file = Path(self.flags["log"])
        self.bundle = Path(self.flags["state"]) / "public" / "bundle.pem"
        self._output = folder / "output.txt"
        self._command = [*wrapper, *self._arguments(), *extra]
        self._environment = clean_environment(folder, PYTHONUNBUFFERED=1, **(env or {}))
        self._sockets = []
        self.process = None
        if policy is not None:
            self.write_policy(policy)

    def _arguments(self):
        if self.carrier == "serve":
            arguments, address = [self.program, "serve"], ["--listen", f"127.0.0.1:{self.port}"]
        else:
            arguments = [BIN / self.carrier, "-s", self.script, "-p", str(self.port)]
            address = ["--listen-host", "127.0.0.1"]
        arguments += [] if self._default_address else address
        for name, values in self.flags.items():
            for value in values if isinstance(values, list) else [] if values is None else [values]:
                if self.carrier == "serve":
                    arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
                else:
                    arguments += ["--set", f"egressguard_{name}={'true' if value is True else value}"]
        return arguments

    def launch(self):
        """Start it without waiting."""
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        return self

    def start(self):
        def ready():
            assert self.process.poll() is None, f"the guard exited:\n{self.output}"
            with suppress(OSError):
                return self.admin("/healthz")

        self.launch()
        wire.wait_for(ready, 60, "the guard to start")
        return self

    def stop(self):
        self.close_sockets()
        if self.process and self.process.poll() is None:
            workers = self.workers
            self.process.kill()
            self.process.wait()
            for worker in workers:
                # It ends by itself, once it has written its last records.
                with suppress(ProcessLookupError), open(hold_process(worker), "rb", 0) as ended:
                    select.select([ended], [], [], 10)

    @property
    def workers(self):
        """Their pids, oldest first. They are forks, so unlike other children they have the same command."""
        pid, found = self.process.pid, []
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(OSError):
                if Path(f"/proc/{child}/cmdline").read_bytes() == command:
                    found.append(int(child))
        return found

    @property
    def serving_pid(self):
        """The process that has the connections."""
        return (self.workers or [self.process.pid])[-1]

    def restart(self):
        """Returns once the new workers serve."""
        before = self.output.count("restarted on")
        self.process.send_signal(signal.SIGUSR2)
        wire.wait_for(lambda: self.output.count("restarted on") > before, 120, "the restart")

    def close_sockets(self):
        while self._sockets:
            self._sockets.pop().close()

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def write_policy(self, text):
        self.policy_file.parent.mkdir(exist_ok=True)
        fresh = self.policy_file.with_suffix(".new")
        fresh.write_text(textwrap.dedent(text))
        fresh.replace(self.policy_file)

    def set_policy(self, text):
        """Save a policy and wait for the guard's record of loading it, which is returned."""
        if self.policy_file.read_text() != textwrap.dedent(text):
            self.after_load(lambda: self.write_policy(text))
        return self.records("policy")[-1]

    def after_load(self, change):
        before = len(self.records("policy"))
        change()
        return wire.wait_for(lambda: self.records("policy")[before:], what="the policy to load")[-1]

    def records(self, event="decision", **wanted):
        lines = self.log_file.read_bytes().split(b"\n")[:-1]
        wanted["event"] = event
        return [
            r for r in map(json.loads, lines) if all(r.get(name) == value for name, value in wanted.items())
        ]

    def record_of(self, reply):
        """The last decision record of a refusal."""
        return self.records(id=reply.id)[-1]

    def admin(self, path):
        """The status and text of a page on the admin address."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(f"http://127.0.0.1:{self.admin_port}{path}", timeout=20)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        """The sum of the series that have these labels, or None if there is none."""
        families = text_string_to_metric_families(self.admin("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return sum(values) if values else None

    def socket(self, address=None):
        """A connection to the guard, closed when the test ends."""
        return self.keep(wire.connect(address or self.port))

    def keep(self, sock):
        self._sockets.append(sock)
        return sock

    def send(self, data, method="GET"):
        sock = self.socket()
        sock.sendall(data)
        return wire.read_reply(sock, method)

    def connect(self, target, headers=None):
        """The reply to a CONNECT."""
        return wire.ask(self.socket(), "CONNECT", target, target, headers)

    def tunnel(self, target, headers=None):
        sock = self.socket()
        reply = wire.ask(sock, "CONNECT", target, target, headers)
        assert reply.status == 200, reply.phrase
        return sock

    def tls(self, target, headers=None, server_name=None):
        """TLS through a tunnel, trusting what a sandbox would: the lab's root, and the guard's CA if any."""
        return self._secure(
            self.tunnel(target, headers), server_name or target.rpartition(":")[0].strip("[]")
        )

    def fetch(self, url, method="GET", headers=None, body=None, proxy_headers=None):
        """One request, as a client with the proxy variables set would make it. A refusal is returned too."""
        scheme, host = urlsplit(url)[:2]
        if scheme == "http":
            return wire.ask(self.socket(), method, url, host, (headers or {}) | (proxy_headers or {}), body)
        target = host if urlsplit(url).port else f"{host}:443"
        sock = self.socket()
        reply = wire.ask(sock, "CONNECT", target, target, proxy_headers)
        if reply.status != 200:
            return reply
        secured = self._secure(sock, urlsplit(url).hostname)
        return wire.ask(secured, method, url.partition(host)[2] or "/", host, headers, body)

    def _secure(self, sock, name):
        context = ssl.create_default_context(cafile=self.lab.pki.file)
        if (ca := self.bundle.with_name("ca.pem")).exists():
            context.load_verify_locations(ca)
        return self.keep(context.wrap_socket(sock, server_hostname=name))

    def client_environment(self, **more):
        """For a real client: the proxy variables and the lab's root."""
        proxies = dict.fromkeys(("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"), self.url)
        roots = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
        trusted = self.bundle if self.bundle.exists() else self.lab.pki.file
        return clean_environment(self.folder, **proxies | dict.fromkeys(roots, trusted) | more)
