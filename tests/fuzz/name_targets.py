"""Properties of the host and path readers, with the C library and a lax server as second opinions."""

import posixpath
import re
import socket
import unicodedata
from contextlib import suppress
from ipaddress import IPv4Address
from urllib.parse import unquote

from egressguard.core.policy.hosts import authority, read_authority, read_host
from egressguard.core.policy.paths import PathSet, RequestPath, path_allowed, read_path_pattern
from egressguard.core.policy.problems import BadValue

_PATTERNS = PathSet([read_path_pattern("/acme/**")])


def _inet_aton(text):
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(text))
    return None


def host(data):
    text = data.decode(errors="backslashreplace")
    for read in (read_authority, lambda text: (read_host(text), None)):
        try:
            found, port = read(text)
        except BadValue as error:
            assert str(error).isprintable()
            continue
        assert read_authority(authority(found, port)) == (found, port), "a second reading differs"
        assert port is None or 0 < port < 65536
        if isinstance(found, str):
            assert re.fullmatch(r"[a-z0-9_.-]{1,253}", found) and all(found.split("."))
            assert _inet_aton(found) is None, "an address passed as a name"
        else:
            assert _inet_aton(text) in (None, found), "the C library reads another address"


def _as_servers_route_it(path):
    """After each of up to three rounds of decoding, with and without the habits of Windows and Tomcat."""
    for _ in range(4):
        lax = re.sub(r";[^/]*", "", unicodedata.normalize("NFKC", path).replace("\\", "/"))
        yield from map(posixpath.normpath, (path, lax))
        path = unquote(path)


def path(data):
    text = data.decode(errors="backslashreplace")
    if path_allowed(_PATTERNS, RequestPath(text)):
        for routed in _as_servers_route_it(text):
            assert f"{routed}/".startswith("/acme/"), f"a server would route it to {routed}"
    try:
        pattern = read_path_pattern(text)
    except BadValue as error:
        assert str(error).isprintable()
    else:
        assert PathSet([pattern]).covers(pattern)
        assert not path_allowed(PathSet([pattern]), RequestPath(f"{text}/../x"))
