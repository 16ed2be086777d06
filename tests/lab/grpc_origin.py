"""A real gRPC server whose messages are plain bytes: python -m tests.lab.grpc_origin PORT PEM"""

import hashlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tests.lab import network

cancelled = threading.Semaphore(0)


def login(_request, context):
    context.set_trailing_metadata([("note", "from the trailers")])
    return hashlib.sha256(dict(context.invocation_metadata())["authorization"].encode()).digest()


def count(request, _context):
    yield from (b"%d" % number for number in range(int(request)))


def hang(_request, context):
    ended = threading.Event()
    context.add_callback(ended.set)
    yield b"hanging"
    if ended.wait(30):
        cancelled.release()


METHODS = {
    "Login": grpc.unary_unary_rpc_method_handler(login),
    "Count": grpc.unary_stream_rpc_method_handler(count),
    "Size": grpc.stream_unary_rpc_method_handler(lambda requests, _: b"%d" % sum(map(len, requests))),
    "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
    "Fail": grpc.unary_unary_rpc_method_handler(
        lambda _, call: call.abort(grpc.StatusCode.NOT_FOUND, "no such é")
    ),
    "Hang": grpc.unary_stream_rpc_method_handler(hang),
    "SawCancel": grpc.unary_unary_rpc_method_handler(lambda *_: b"%d" % cancelled.acquire(timeout=10)),
}

if __name__ == "__main__":
    pem = Path(sys.argv[2]).read_bytes()
    handlers = [grpc.method_handlers_generic_handler(name, METHODS) for name in ("lab.Open", "lab.Admin")]
    server = grpc.server(ThreadPoolExecutor(8), handlers)
    server.add_secure_port(f"{network.PUBLIC}:{sys.argv[1]}", grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    print("ready", flush=True)
    sys.stdin.read()
