"""The pipes of one command in a `Sandbox`. Each is served by the running loop, and closes our end itself."""

import asyncio
import os

# The most that a pipe can hold, so that one read empties it.
_PIECE = 1024 * 1024


class Input:
    """Gives a command its bytes, and then the end of the file."""

    def __init__(self, content: bytes) -> None:
        self.theirs, self._ours = os.pipe()
        self._rest = memoryview(content)
        self._open = True
        os.set_blocking(self._ours, False)
        asyncio.get_running_loop().add_writer(self._ours, self._write)

    def _write(self) -> None:
        try:
            self._rest = self._rest[os.write(self._ours, self._rest) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.close()
        if not self._rest:
            self.close()

    def close(self) -> None:
        if self._open:
            self._open = False
            asyncio.get_running_loop().remove_writer(self._ours)
            os.close(self._ours)


class Output:
    """Keeps the last `most` bytes that a command writes. It stays in `unclosed` while it has a writer."""

    def __init__(self, most: int, unclosed: set["Output"]) -> None:
        self._ours, self.theirs = os.pipe()
        self._most = most
        self._kept = bytearray()
        self._unclosed = unclosed
        self.truncated = False
        # Set by the first byte, or when the last writer has gone.
        self.heard = asyncio.Event()
        unclosed.add(self)
        os.set_blocking(self._ours, False)
        asyncio.get_running_loop().add_reader(self._ours, self._read)

    def _read(self) -> None:
        try:
            piece = os.read(self._ours, _PIECE)
        except BlockingIOError:
            return
        self.heard.set()
        self._kept += piece
        if (excess := len(self._kept) - self._most) > 0:
            del self._kept[:excess]
            self.truncated = True
        if not piece:
            self.close()

    def take(self) -> bytes:
        """All that was written so far.

        Later output is read and dropped, since a closed or full pipe would stop a background process.
        """
        if self in self._unclosed:
            self._read()
        taken, self._kept, self._most = bytes(self._kept), bytearray(), 0
        return taken

    def close(self) -> None:
        self._unclosed.remove(self)
        asyncio.get_running_loop().remove_reader(self._ours)
        os.close(self._ours)
        self.heard.set()
