"""`serve` where there is neither splice nor epoll, as on macOS."""

import hashlib

from tests.lab.origin import blob_sha256

NOT_LINUX = "import os, select, selectors, socket\ndel os.splice, socket.SOCK_NONBLOCK\n"
NOT_LINUX += "del select.epoll\n"


def test_tunnels_and_http_work_with_plain_copies(start_guard, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOT_LINUX)
    guard = start_guard("allow: [a.test]", env={"PYTHONPATH": tmp_path})
    for scheme in ("https", "http", "https"):
        body = guard.fetch(f"{scheme}://a.test/bytes/20000000").body
        assert hashlib.sha256(body).hexdigest() == blob_sha256(20_000_000)
        assert guard.fetch(f"{scheme}://bad.test/").status == 403
        guard.close_sockets()
    assert "Traceback" not in guard.output
