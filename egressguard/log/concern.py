"""Which refusals were attempts to reach cloud metadata or an internal address."""

import re
from typing import TYPE_CHECKING

from egressguard.log.runs import VERIFY_RUN

if TYPE_CHECKING:
    from egressguard.log.parsing import DecisionRecord

METADATA = "metadata"
# The address classes of well-known internal names. A refused name is never looked up, so its record has no
# address class.
INTERNAL_NAMES = {
    "metadata": METADATA,
    "metadata.google.internal": METADATA,
    "metadata.goog": METADATA,
    "instance-data": METADATA,
    "instance-data.ec2.internal": METADATA,
    "localhost": "loopback",
    "host.docker.internal": "private",
}
# An IPv4 address has no letter, and an IPv6 address has a colon.
_NAME = re.compile(r"[^:a-z]*[a-z][^:]*")
_NOT_PUBLIC = frozenset({"private", "loopback", "link_local", "reserved"})
# These reasons arise only after the policy has accepted the address, such as that of a company's mirror. They
# are therefore no cause for alarm.
_AFTER_THE_ADDRESS = frozenset(
    {"host_mismatch", "sni_mismatch", "method_not_allowed", "path_not_allowed"}
    | {"protocol_not_allowed", "upload_limit_exceeded", "operation_not_allowed", "secret_in_request"}
    | {"rate_limit_exceeded", "store_unavailable"}
)


def alarming_class(
    decision: str, reason: str | None, host: str | None, address_class: str | None
) -> str | None:
    """The class of the address that a client tried to reach, if that should alarm anyone."""
    kind = address_class or INTERNAL_NAMES.get(host or "")
    if decision != "allow" and kind == METADATA:
        return kind
    # A name's record may have its addresses although they passed, and something else was refused.
    if address_class and reason != "address_not_allowed" and host and _NAME.fullmatch(host):
        return None
    return kind if decision == "deny" and reason not in _AFTER_THE_ADDRESS and kind in _NOT_PUBLIC else None


def from_verify(record: "DecisionRecord") -> bool:
    return record.probe or bool(record.run and VERIFY_RUN.fullmatch(record.run))


def concern(record: "DecisionRecord") -> str | None:
    if record.probe and record.decision == "deny":
        return None
    return alarming_class(record.decision, record.reason, record.host, record.address_class)
