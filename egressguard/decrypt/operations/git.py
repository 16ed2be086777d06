"""Git's smart HTTP protocol (gitprotocol-http and gitprotocol-pack).

A push is a list of ref commands in pkt-lines, a flush packet, and the pack. Only the commands are read.
"""

import re
from collections.abc import Iterator

from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.text import quoted
from egressguard.core.wire.attempt import Reply
from egressguard.decrypt.checkpoints import checkpoint
from egressguard.decrypt.operations.reader import MOST_OPERATIONS, Fields, Head, Reader, Unreadable

_OPENINGS = {"service=git-upload-pack": Action.FETCH, "service=git-receive-pack": Action.PUSH}
_PUSH_RESULT = "application/x-git-receive-pack-result"
_FLUSH = b"0000"
_LONGEST_PACKET = 65520
# A longer list of refs gets the usual 403. Its report would be large, and the list is not kept for one.
_MOST_PASSED_IN_REPORT_MODE = 128 * 1024
_LENGTH = re.compile(rb"[0-9a-f]{4}")
_SHALLOW = re.compile(rb"shallow (?:[0-9a-f]{40}|[0-9a-f]{64})")
_COMMAND = re.compile(
    rb"(?:[0-9a-f]{40} ([0-9a-f]{40})|[0-9a-f]{64} ([0-9a-f]{64})) ([^\0]{1,1024})(?:\0([ -~]*))?"
)
# What git-check-ref-format forbids. A server that lets it pass might resolve it to another ref.
_BAD_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\\ufffd]|\.\.|@\{|//|/\.|\.lock(?:/|$)|[./]$")


class GitReader(Reader):
    reads_whole_body = False

    def __init__(self, head: Head, most: int) -> None:
        super().__init__(head, most)
        self._service = head.path.rpartition("/")[2]
        self._position = 0
        self._commands: list[Operation] = []
        self._capabilities: list[bytes] = []
        self._flushed = False

    def enough(self) -> bool:
        if self._service != "git-receive-pack":
            return True
        while not self._flushed and (line := self._next_line()) is not None:
            self._read_line(line)
            checkpoint()
        return self._flushed

    def operations(self) -> Iterator[Operation]:
        head = self.head
        if self._service == "refs":
            if head.method != "GET" or head.query not in _OPENINGS or self.body:
                raise Unreadable("this is not a request of git's smart HTTP protocol")
            yield Operation(_OPENINGS[head.query])
        elif (
            head.method != "POST"
            or head.query
            or head.media_type() != f"application/x-{self._service}-request"
        ):
            raise Unreadable("this is not a request of git's smart HTTP protocol")
        elif self._service == "git-upload-pack":
            yield Operation(Action.FETCH)
        elif not self._flushed:
            raise Unreadable("the push ends inside its list of refs")
        else:
            # Before a large push, git tries its credentials with an empty one.
            yield from self._commands or [Operation(Action.PUSH)]

    def forget(self) -> None:
        super().forget()
        if self._position > _MOST_PASSED_IN_REPORT_MODE:
            self._commands, self._capabilities = [], []

    def refusal(self, message: str, fields: Fields) -> Reply | None:
        """git shows no body of a 403 at this stage. It does show a push's report, which comes with a 200."""
        reports = {b"report-status", b"report-status-v2"}.intersection(self._capabilities)
        if not (self._flushed and reports and _PUSH_RESULT in self.head.values("accept")):
            return None
        summary = message.splitlines()[0]
        lines = ["unpack ok", *(f"ng {command.name} {summary}" for command in self._commands)]
        report = b"".join(_packet(f"{line}\n".encode()) for line in lines) + _FLUSH
        if {b"side-band", b"side-band-64k"}.intersection(self._capabilities):
            report = _band(2, f"{message}\n".encode()) + _band(1, report) + _FLUSH
        return Reply(200, _PUSH_RESULT, report)

    def _next_line(self) -> bytes | None:
        start = self._position
        prefix = bytes(self.body[start : start + 4])
        self._flushed = prefix == _FLUSH
        if len(prefix) < 4 or self._flushed:
            return None
        if not _LENGTH.fullmatch(prefix) or not 4 < int(prefix, 16) <= _LONGEST_PACKET:
            raise Unreadable("the push is not in git's packet format")
        end = start + int(prefix, 16)
        if end > len(self.body):
            return None
        self._position = end
        return bytes(self.body[start + 4 : end]).removesuffix(b"\n")

    def _read_line(self, line: bytes) -> None:
        if _SHALLOW.fullmatch(line):
            return
        if line.startswith(b"push-cert"):
            raise Unreadable("a signed push is not read: push without --signed")
        if not (command := _COMMAND.fullmatch(line)):
            raise Unreadable("the push has a line that is not a ref command")
        ref = command[3].decode(errors="replace")
        if not ref.startswith("refs/") or _BAD_REF.search(ref):
            raise Unreadable(f"{quoted(ref)} is not a valid ref")
        if len(self._commands) == MOST_OPERATIONS:
            raise Unreadable(f"the push has more than {MOST_OPERATIONS:,} refs")
        deletes = not (command[1] or command[2]).strip(b"0")
        self._commands.append(Operation(Action.DELETE if deletes else Action.PUSH, ref))
        self._capabilities = self._capabilities or (command[4] or b"").split()


def packet_lines(body: bytes) -> tuple[list[bytes], bool]:
    """The text of a request, such as a push's refs and options, and whether a pack comes after it."""
    lines, at = [], 0
    while _LENGTH.fullmatch(prefix := body[at : at + 4]):
        # A length below 4 is that of a flush or a delimiter.
        end = at + max(4, int(prefix, 16))
        lines.append(body[at + 4 : end].removesuffix(b"\n").replace(b"\0", b" "))
        at = end
        checkpoint()
    has_pack = body.startswith(b"PACK", at)
    return [*filter(None, lines), b"PACK..." if has_pack else body[at:]], has_pack


def _packet(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def _band(number: int, data: bytes) -> bytes:
    """In packets of the 1,000 bytes that the older `side-band` allows."""
    return b"".join(
        _packet(bytes([number]) + data[start : start + 995]) for start in range(0, len(data), 995)
    )
