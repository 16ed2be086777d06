"""Which refusals are attempts on metadata or on the inside of the network. `serve` imports this at start."""

from egressguard.audit.record import Record

METADATA = "metadata"
# A refused name is never looked up, so these have no address class in the log.
TELLING_NAMES = {
    "metadata": METADATA,
    "metadata.google.internal": METADATA,
    "metadata.goog": METADATA,
    "instance-data": METADATA,
    "instance-data.ec2.internal": METADATA,
    "localhost": "loopback",
    "host.docker.internal": "private",
}
_NOT_PUBLIC = frozenset({"private", "loopback", "link_local", "reserved"})
# These come after the policy has accepted the address, as it does for a company's mirror.
_AFTER_THE_ADDRESS = frozenset(
    {"host_mismatch", "sni_mismatch", "method_not_allowed", "path_not_allowed"}
    | {"protocol_not_allowed", "upload_limit_exceeded"}
)


def concern(record: Record) -> str | None:
    """The class of the address that a decision record tried to reach, if that should alarm anyone."""
    if record["decision"] == "allow":
        return None
    kind = record["address_class"] or TELLING_NAMES.get(record["host"])
    if kind == METADATA:
        return METADATA
    refused = record["decision"] == "deny" and record["reason"] not in _AFTER_THE_ADDRESS
    return str(kind) if refused and kind in _NOT_PUBLIC else None
