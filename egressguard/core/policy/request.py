"""What the decision is asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from egressguard.core.policy.ecosystems import Package
from egressguard.core.policy.hosts import Host
from egressguard.core.policy.operations import Operation, OperationRule

# Headers with which frameworks let a request claim another method or path than its first line.
METHOD_OVERRIDES = frozenset({"x-http-method-override", "x-http-method", "x-method-override"})
PATH_OVERRIDES = frozenset({"x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-uri"})
BODILESS_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# These echo the request, and would hand an injected secret to the sandbox.
ECHOING_METHODS = frozenset({"TRACE", "TRACK"})


@dataclass(slots=True)
class Request:
    """What a client asks for. A tunnel has no path."""

    host: Host
    port: int
    method: str = "CONNECT"
    # As sent, without the query.
    path: str | None = None
    # It came in TLS that the guard ended, and will leave in TLS that the guard verified.
    secure: bool = False
    upgrade: bool = False
    has_body: bool = False
    # Lower case, with hyphens for all punctuation.
    header_names: frozenset[str] = frozenset()
    opens_git_push: bool = False
    # What its body would do. None until a reader has found out, and no rule for operations lets that pass.
    operations: tuple[Operation, ...] | None = None
    # The key of the rule that it was read for. A reload can put another protocol at its path.
    read_as: str | None = None
    # Set where the operations were too many to keep. These rules judged them all, and `operations` holds only
    # the first that they refused. No other rules let the request pass.
    judged_by: Sequence[OperationRule] | None = None
    # Under `ask: true`, whether a person has released this very request. None until they have been asked.
    approved: bool | None = None
    # When the release that it asks for was made. None until the registry's index has been consulted.
    release_date: float | None = None

    @property
    def package(self) -> Package | None:
        """What it asks of a package registry, once it has been read."""
        return self.operations[0].package if self.operations else None

    @property
    def could_hide_request(self) -> bool:
        """A server that ignores the body of a GET would read it as the next request, which nobody judged."""
        return self.has_body and self.method.upper() in BODILESS_METHODS


def opens_git_push(method: str, target: str) -> bool:
    """Whether this is the request with which git begins a push. `target` has its query."""
    path, _, query = target.partition("?")
    return method == "GET" and path.endswith("/info/refs") and query == "service=git-receive-pack"


class Content(Enum):
    """What a tunnel holds."""

    UNKNOWN = auto()
    HTTP = auto()
    # TLS that the guard must end, and TLS that passes unread.
    DECRYPTED = auto()
    TLS = auto()
    # Anything else. It needs `protocol: tcp`.
    RAW = auto()
