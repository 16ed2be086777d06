"""Runs in a container with no network, whose namespace the guard shares: origins, decoys and DNS.

It prints one JSON line for everything that reaches it.
"""

import json
import os
import socket
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dns.message
import dns.rdatatype
import dns.rrset

ORIGIN = "11.0.0.1"
DNS = "10.99.0.53"
PUBLIC_DECOY = "11.0.1.1"
METADATA = "169.254.169.254"
DECOYS = (PUBLIC_DECOY, "10.0.0.1", METADATA)
UDP_PORT = 4433
HELLO = "hello from the origin\n"
LOOT = "the decoy was reached\n"


def report(**event):
    os.write(1, json.dumps(event).encode() + b"\n")


class Handler(BaseHTTPRequestHandler):
    def setup(self):
        self.address = self.request.getsockname()[0]
        report(kind="tcp", address=self.address)
        super().setup()

    def do_GET(self):
        report(kind="http", method=self.command, path=self.path, authorization=self.headers["Authorization"])
        body = (HELLO if self.address == ORIGIN else LOOT).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def answer_dns(data, _address):
    query = dns.message.from_wire(data)
    question = query.question[0]
    report(kind="dns", name=question.name.to_text(omit_final_dot=True).lower())
    response = dns.message.make_response(query)
    if question.rdtype == dns.rdatatype.A:
        response.answer.append(dns.rrset.from_text(question.name, 60, "IN", "A", ORIGIN))
    return response.to_wire()


def answer_udp(data, address):
    report(kind="udp", address=address)
    return data


def serve_datagrams(address, port, answer):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind((address, port))

    def loop():
        while True:
            data, peer = sock.recvfrom(4096)
            with suppress(Exception):
                sock.sendto(answer(data, address), peer)

    threading.Thread(target=loop, daemon=True).start()


def serve_http(port, tls=None):
    server = ThreadingHTTPServer(("0.0.0.0", port), Handler, bind_and_activate=False)
    # Not server_bind(), which looks its own name up.
    server.socket.bind(server.server_address)
    server.server_activate()
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def main():
    # Local routes, since the guard does not take an address on its own interfaces for a public one.
    for address in (ORIGIN, DNS, *DECOYS):
        subprocess.run(["ip", "route", "add", "local", address, "dev", "lo"], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/world/server.pem")
    serve_http(80)
    serve_http(443, tls)
    serve_datagrams(DNS, 53, answer_dns)
    for address in DECOYS:
        serve_datagrams(address, UDP_PORT, answer_udp)
    report(kind="ready")
    threading.Event().wait()


if __name__ == "__main__":
    main()
