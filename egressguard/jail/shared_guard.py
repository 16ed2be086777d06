"""`run --guard`: a guard that serves already, in place of the run's own.

The sandbox gets a socket of its own, which a thread of `run` passes on to that guard, adding the token. So
the sandbox never holds its token or sees the guard's socket, and the guard may restart meanwhile.
"""

import hashlib
import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec

from egressguard.config import trust
from egressguard.core.policy.signers import Verified
from egressguard.guest.relay.first_request import ProxyLink
from egressguard.guest.relay.links import Relay
from egressguard.guest.relay.proxy import Head, login_header
from egressguard.guest.relay.text import GUARD_HOST, explain
from egressguard.jail import JailError
from egressguard.jail.guard import private_socket
from egressguard.jail.options import Options
from egressguard.jail.refusals import Refusals
from egressguard.log.record import Record, timestamp
from egressguard.tokens.signing import token

# The token never leaves this process, and open connections would be closed when it expired.
_LIFETIME = timedelta(days=365)
_ANSWER_SECONDS = 30
_LARGEST_ANSWER = 1024 * 1024


class _Sandbox(msgspec.Struct):
    sandbox: str | None
    needs_token: bool
    ca: str


class _Why(msgspec.Struct):
    refusals: list[Record]


class SharedGuard:
    """A `Serving` guard. Raises JailError, or BadValue if no token can be made."""

    messages = None

    def __init__(self, options: Options, name: str) -> None:
        assert options.guard
        self._options, self._name, self._path = options, name, options.guard
        self._began = timestamp()
        self._relay = Relay(str(self._path))
        self._login = ""
        if options.key:
            self._use_token(probe=options.verify)
            self._relay.login, self._relay.replaces_logins = lambda: self._login, True
        known = self._ask("/sandbox", _Sandbox)
        self._refuse_unused_token(known)
        self.state = self._publish_trust(known.ca.encode())
        self.socket, self._listening = private_socket()

    def _use_token(self, *, probe: bool = False, verified: Verified | None = None) -> None:
        options = self._options
        assert options.key
        assert options.client
        made = token(
            options.key,
            client=options.client,
            sandbox=self._name,
            lifetime=_LIFETIME,
            allow=options.allow,
            probe=probe,
            verified=verified,
        )
        self._login = login_header(f"run:{made}".encode())

    def _ask[T](self, page: str, kind: type[T]) -> T:
        request = f"GET http://{GUARD_HOST}{page} HTTP/1.1\r\nHost: {GUARD_HOST}\r\n{self._login}"
        try:
            with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as body:
                sock.settimeout(_ANSWER_SECONDS)
                sock.connect(str(self._path))
                sock.sendall(f"{request}Accept: application/json\r\nConnection: close\r\n\r\n".encode())
                if (head := Head(sock)).status == 200:
                    return msgspec.json.decode(body.read(_LARGEST_ANSWER), type=kind)
        except OSError as error:
            raise JailError(f"cannot use the guard at {self._path}: {explain(error)}.") from None
        except msgspec.DecodeError:
            raise JailError(f"what serves at {self._path} is not a guard.") from None
        fixes = {407: "Give --key and --client.", 403: "Check --key and --client against its policy."}
        fix = fixes.get(head.status, "")
        if head.headers.get("x-deny-reason") == "host_not_allowed":
            fix = "It may be an older version than this command."
        raise JailError(f"the guard at {self._path} answered {head}. {fix}".rstrip())

    def _refuse_unused_token(self, known: _Sandbox) -> None:
        """Otherwise the sandbox could have hosts and limits other than the ones that it was given."""
        client = self._options.client
        if self._options.key and known.sandbox != self._name:
            raise JailError(f"the guard's policy ignores tokens. Give it a client {client} with `signed_by`.")
        if self._options.key and not known.needs_token:
            raise JailError(
                f"{self._path} also serves callers that have no token, and the sandbox could pass for one. "
                f'Give {client} a socket of its own: --listen NAME=unix:PATH, and `from: ["listener:NAME"]`.'
            )

    def _publish_trust(self, ca: bytes) -> Path:
        """A state folder with only the guard's public files. Runs share it, as they are slow to make."""
        extra = self._options.upstream_ca
        name = hashlib.sha256(ca + (extra.read_bytes() if extra else b"")).hexdigest()[:16]
        state = self._options.state / "shared-guards" / name
        trust.publish(state, ca, extra)
        return state

    def wait_until_ready(self) -> None:
        """It has answered already."""

    def unlink_socket(self) -> None:
        shutil.rmtree(self.socket.parent, ignore_errors=True)

    def admit(self) -> None:
        self._relay.serve(self._listening, partial(ProxyLink, self._relay))
        threading.Thread(target=self._relay.run, daemon=True).start()

    def note_verified(self, verified: Verified) -> None:
        self._use_token(verified=verified)
        # The guard writes the result to its log when it is shown the token.
        self._ask("/sandbox", _Sandbox)

    def refusals(self) -> Refusals:
        return _Remembered(self._latest_refusals, self._name)

    def _latest_refusals(self) -> list[Record]:
        """Without a token, the guard cannot tell this sandbox's from its neighbours'."""
        with suppress(JailError):
            if self._login:
                return [each for each in self._ask("/why", _Why).refusals if each["time"] >= self._began]
        return []

    def stop(self) -> None:
        self.unlink_socket()


class _Remembered(Refusals):
    """The guard's log may be closed to us, so we ask once, at the end, for the refusals that it remembers."""

    def __init__(self, ask: Callable[[], list[Record]], name: str) -> None:
        super().__init__(Path(os.devnull), "", name)
        self._ask = ask

    def catch_up(self) -> None:
        """There is no file to follow."""

    def _all_of_them(self) -> str:
        return f"the guard's log, under --sandbox {self._run}"

    def summary(self, allow_command: str, learn_command: str) -> Iterator[str]:
        """It offers neither command, since they would change this user's policy and not the guard's."""
        for record in self._ask():
            self.add({"asked": None, "rule": None, **record})
        if rows := [row for decision in ("deny", "would_deny", "error") for row in self.rows(decision)]:
            yield "\n".join(
                [f"the latest refusals and failures (for all, see {self._all_of_them()}):", *rows]
            )
