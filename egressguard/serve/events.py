"""What a parent asks of a guard that it starts as a child, and the event that the child sends back.

The event has a pipe of its own. The child's standard error carries only text for a person, since the commands
that the guard runs write there too.
"""

from typing import IO

from egressguard.serve.encoding import Message, decode

# By the names in config/settings.py, as `read_settings` takes them.
type GivenSettings = dict[str, bool | str | list[str]]

# A guard waits this long for a login's refresh after `drain_timeout`, so its parent must not kill it sooner.
REFRESH_SECONDS = 25


class ListenAt(Message, frozen=True):
    # As --listen takes it.
    address: str
    # False if the user did not choose the address.
    chosen: bool


class ListenOn(Message, frozen=True):
    """A Unix socket that already listens, and that the child inherits."""

    name: str
    fd: int


class StartRequest(Message, frozen=True):
    settings: GivenSettings
    listen: ListenAt | ListenOn
    workers: int = 0
    quiet: bool = True
    # An inherited socket to `egressguard.Sandbox`: see harness.py.
    harness: int | None = None
    # An inherited pipe, under `run --verify`: see probes.py.
    verifying: int | None = None


class Ready(Message, frozen=True):
    url: str
    admin_url: str | None
    page_url: str | None
    # The variables that stand for credentials in a sandbox.
    placeholders: dict[str, str]


class Failed(Message, frozen=True):
    reason: str


class Event(Message, frozen=True):
    outcome: Ready | Failed


def read_outcome(events: IO[bytes]) -> Ready | Failed | None:
    """Blocks until the guard serves or has failed. None means that it ended without saying which."""
    line = events.readline()
    return decode(line, Event).outcome if line.endswith(b"\n") else None
