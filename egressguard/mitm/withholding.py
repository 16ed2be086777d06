"""Keeping the policy's secrets out of flows, which get printed, saved and shared.

A part of a head that holds a secret is shown as a placeholder. If the message is allowed, as it is at a host
under `except`, the part is put back before the message is passed on. A body with a secret is not shown.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from secrets import token_hex

from mitmproxy import http

from egressguard.core.net.quota import Share
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.messages import Head
from egressguard.decrypt.bodies import Allowance, decoder_to_search
from egressguard.decrypt.checkpoints import with_checkpoints
from egressguard.decrypt.codings import BadCoding, Decoder
from egressguard.decrypt.secrets.search import Scanner, SecretSet
from egressguard.decrypt.work import Work

# A small body can stand for gigabytes. One that is larger than this when decoded is not searched or shown.
_MOST_DECODED = 16 * 1024 * 1024
_MOST_HEADERS = 100
_PLACEHOLDER = re.compile(rb"withheld-[0-9a-f]{12}")


class Withheld:
    """What is kept back from one request or one response."""

    def __init__(self, secrets: SecretSet, new_work: Callable[[], Work], share: Share) -> None:
        self._secrets = secrets
        self._new_work = new_work
        self._window = Allowance(share)
        self._originals: dict[bytes, bytes] = {}
        # A secret is in the URL, and not in its path alone.
        self.spans_url = False

    @property
    def hid_anything(self) -> bool:
        return bool(self._originals)

    def holds_secret(self, text: bytes) -> bool:
        return bool(self._secrets.find(text) or self._secrets.find_in_name(text.decode(errors="replace")))

    def hide(self, message: http.Message, url: bytes = b"") -> None:
        """`url` is a request's host and path as the client wrote them, since a secret can span the two."""
        if isinstance(message, http.Request):
            data = message.data
            in_path = self.holds_secret(data.path)
            self.spans_url = not in_path and self.holds_secret(url)
            if data.path and (in_path or self.spans_url):
                data.path = b"/" + self._placeholder(data.path[1:])
            if self.spans_url:
                data.host = self._placeholder(data.host.encode(errors="replace")).decode()
                data.authority = data.authority and self._placeholder(data.authority)
        _replace_start_line(
            message, lambda part: self._placeholder(part) if self.holds_secret(part) else part
        )
        headers = message.headers.fields
        if self.spans_url or self._in_headers(headers):
            # To search thousands of headers one by one would hold up other clients.
            hide_all = len(headers) > _MOST_HEADERS
            message.headers.fields = tuple(self._hidden_header(*each, hide_all) for each in headers)

    def _in_headers(self, headers: Sequence[tuple[bytes, bytes]]) -> bool:
        """A secret with a colon in it can be sent as a header's name and value."""
        return any(self.holds_secret(b"\0".join(map(colon.join, headers))) for colon in (b":", b": "))

    def _hidden_header(self, name: bytes, value: bytes, always: bool) -> tuple[bytes, bytes]:
        if always or self._in_headers([(name, value)]):
            only_value = not always and self.holds_secret(value) and not self.holds_secret(name)
            return name if only_value else self._placeholder(name), self._placeholder(value)
        return name, self._placeholder(value) if self.spans_url and name.lower() == b"host" else value

    def _placeholder(self, original: bytes) -> bytes:
        # It is random, so that no peer can write one and have it expanded.
        placeholder = f"withheld-{token_hex(6)}".encode()
        self._originals[placeholder] = original
        return placeholder

    def restored[M: http.Message](self, message: M) -> M:
        """A copy that has the original parts, wherever another addon has left their placeholders."""
        if self._originals:
            message, restore = message.copy(), self._restore
            message.headers.fields = tuple((restore(n), restore(v)) for n, v in message.headers.fields)
            _replace_start_line(message, restore)
        return message

    def _restore(self, part: bytes) -> bytes:
        return _PLACEHOLDER.sub(lambda found: self._originals.get(found[0], found[0]), part)

    async def may_show(self, head: Head, content: bytes) -> bool:
        """Whether a body is known to hold no secret, both as it is and decoded."""
        work = self._new_work()
        work.earn(len(content))
        try:
            return await work.run(partial(self._is_clean, head, content))
        except (BadCoding, Refusal):
            return False
        finally:
            work.close()
            self._window.resize(0)

    def _is_clean(self, head: Head, content: bytes) -> bool:
        for decoder in filter(None, (Decoder(), decoder_to_search(head, self._window.add))):
            scanner, size = Scanner(self._secrets), 0
            for piece in with_checkpoints(decoder.feed(content)):
                size += len(piece)
                if size > max(len(content), _MOST_DECODED) or scanner.find(piece):
                    return False
        return True


def _replace_start_line(message: http.Message, replace: Callable[[bytes], bytes]) -> None:
    if isinstance(message, http.Request):
        data = message.data
        data.method, data.authority, data.path = map(replace, (data.method, data.authority, data.path))
        data.host = replace(data.host.encode(errors="replace")).decode(errors="replace")
    elif isinstance(message, http.Response):
        message.data.reason = replace(message.data.reason)
