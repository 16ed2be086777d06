"""Clients that download in parallel open connections that they never use. Those are no TLS failures."""

import socket
import subprocess

import pytest

from tests.lab import http2, programs, wire
from tests.lab.guard import clean_environment
from tests.lab.lab import HELLO

POLICY = 'allow: [{host: "*.example.com", ports: [443, 7010], inspect: true}]'
DOWNLOADS = 200
GO = """
package main

import (
	"io"
	"net/http"
	"os"
	"sync"
)

func main() {
	var done sync.WaitGroup
	slots := make(chan bool, 40)
	for _, url := range os.Args[1:] {
		done.Add(1)
		slots <- true
		go func(url string) {
			defer done.Done()
			response, err := http.Get(url)
			if err != nil {
				panic(err)
			}
			body, _ := io.ReadAll(response.Body)
			response.Body.Close()
			os.Stdout.Write(body)
			<-slots
		}(url)
	}
	done.Wait()
}
"""


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("go")
    (folder / "get.go").write_text(GO)
    build = [programs.need("go"), "build", "get.go"]
    subprocess.run(build, cwd=folder, env=clean_environment(folder, CGO_ENABLED=0), check=True)
    curl = ["curl", "-sS", "--parallel"]
    return {"go": [str(folder / "get")], "curl": curl, "eager-curl": [*curl, "--parallel-immediate"]}


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(POLICY, workers=1)


def failures(guard, host):
    """Once each of the host's tunnels has ended."""

    def all_closed():
        opened = guard.records(host=host, method="CONNECT", decision="allow")
        return len(guard.records("close", host=host)) == len(opened)

    wire.wait_for(all_closed)
    return [record["detail"] for record in guard.records(host=host, reason="client_tls_failure")]


@pytest.mark.parametrize("port", [443, 7010], ids=["http1", "http2"])
@pytest.mark.parametrize("client", ["go", "curl", "eager-curl"])
def test_parallel_downloads_leave_no_error(guard, lab, commands, client, port):
    host = f"{client}-{port}.example.com"
    http2.Origin(lab, host, 7010)
    urls = [f"https://{host}:{port}/{number}" for number in range(DOWNLOADS)]
    done = programs.run(*commands[client], *urls, env=guard.client_environment())
    assert done.stdout.encode() == HELLO * DOWNLOADS, done.stderr
    assert failures(guard, host) == []


def secured(guard, host):
    return guard.tls(f"{host}:443")


@pytest.mark.parametrize("spare_closes_first", [True, False])
def test_a_spare_connection_is_no_failure_whenever_it_closes(guard, lab, spare_closes_first):
    host = f"order-{spare_closes_first}.example.com".lower()
    spare, used = secured(guard, host), secured(guard, host)
    if spare_closes_first:
        spare.shutdown(socket.SHUT_WR)
        wire.wait_for(lambda: guard.records("close", host=host))
    assert wire.ask(used, "GET", "/", host).body == HELLO
    used.close()
    wire.wait_for(lambda: len(guard.records("close", host=host)) > spare_closes_first)
    if not spare_closes_first:
        spare.shutdown(socket.SHUT_WR)
    assert failures(guard, host) == []


def test_connections_of_which_none_is_used_leave_one_record(guard, lab):
    host = "unused.example.com"
    assert guard.fetch(f"https://{host}/").body == HELLO
    guard.close_sockets()
    assert failures(guard, host) == []
    for sock in [secured(guard, host) for _ in range(3)]:
        sock.shutdown(socket.SHUT_WR)
    assert failures(guard, host) == ["the client closed without a request; it may not trust the guard's CA"]


@pytest.mark.parametrize("command", ["curl -sS", "wget -O-", "git ls-remote"])
def test_a_client_that_distrusts_the_ca_is_logged_beside_one_that_trusts_it(guard, lab, command):
    host = f"beside-{command.split()[0]}.example.com"
    assert wire.ask(secured(guard, host), "GET", "/", host).body == HELLO
    roots = dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), lab.pki.file)
    assert programs.run(
        *command.split(), f"https://{host}/", env=guard.client_environment(**roots)
    ).returncode
    (record,) = wire.wait_for(lambda: guard.records(host=host, reason="client_tls_failure"))
    assert "trust the guard's CA" in record["detail"]
