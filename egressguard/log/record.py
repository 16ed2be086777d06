"""The records of the decision log. Their fields are public: add, never rename."""

import json
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

import msgspec

from egressguard.core.policy.hosts import Address, address_text
from egressguard.core.policy.request import Request
from egressguard.core.policy.signers import Verified
from egressguard.core.policy.verdict import Verdict

type Record = dict[str, Any]

FORMAT_VERSION: Final = 1
# The host of a record that counts requests for different hosts.
MANY_HOSTS: Final = "*"
_LONGEST_ASKED: Final = 256
LONGEST_PATH: Final = 512
_ENCODER: Final = msgspec.json.Encoder()
# DEL is the one control character of ASCII that JSON need not escape.
_DELETE: Final = 0x7F
_FRACTIONS: Final = [f".{each:03d}Z" for each in range(1000)]


@lru_cache(maxsize=1)
def _second(since_1970: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(since_1970))


def timestamp() -> str:
    milliseconds = time.time_ns() // 1_000_000
    return _second(milliseconds // 1000) + _FRACTIONS[milliseconds % 1000]


def _capped(text: str | None, size: int) -> str | None:
    if text is None or text.isascii():
        return text and text[:size]
    return text.encode(errors="backslashreplace")[:size].decode(errors="ignore")


def encode(record: Record) -> bytes:
    """The record as one line of ASCII, so that `tail` shows no control character that a client sent."""
    try:
        line = _ENCODER.encode(record)
        if line.isascii() and _DELETE not in line:
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    # msgspec is seven times as fast, but only the standard library can escape what is not ASCII.
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def event_record(event: str, **fields: object) -> Record:
    return {"v": FORMAT_VERSION, "time": timestamp(), "event": event, **fields}


def verify_record(verified: Verified, client: str | None = None, sandbox: str | None = None) -> Record:
    """The result of `run --verify`. Only a shared guard knows the client and the sandbox, from the token.

    Otherwise the record's `run` names the sandbox. The probes' own decision records have `"probe": true`.
    """
    return event_record("verify", client=client, sandbox=sandbox, **verified.fields())


def decision_record(
    verdict: Verdict,
    request: Request | None,
    *,
    record_id: str | None,
    policy: str,
    client: str | None,
    peer: str | None = None,
    method: str | None = None,
    asked: str | None = None,
    detail: str | None = None,
    http_version: str | None = None,
    stream: int | None = None,
    protocol: str | None = None,
    sandbox: str | None = None,
) -> Record:
    """`request` is None where the client's bytes could not be read as one."""
    addresses: Sequence[str] | None = [address_text(address) for address in verdict.addresses] or None
    record: Record = {
        "v": FORMAT_VERSION,
        "time": timestamp(),
        "event": "decision",
        "id": record_id,
        "decision": str(verdict.decision),
        "reason": verdict.reason and str(verdict.reason),
        "client": client,
        "peer": peer,
        "method": request.method if request else method,
        "asked": _capped(asked, _LONGEST_ASKED),
        "host": str(request.host) if request else None,
        "port": request.port if request else None,
        "path": _capped(request.path, LONGEST_PATH) if request else None,
        "addresses": addresses,
        "address_class": verdict.address_class and str(verdict.address_class),
        "rule": verdict.rule.label if verdict.rule else None,
        "policy": policy,
        "detail": detail,
        "http_version": http_version,
        "stream": stream,
        "protocol": protocol,
        "sandbox": sandbox,
    }
    if request and request.operations and (package := request.package) and package.name:
        record["package"] = _capped(package.name, _LONGEST_ASKED)
        record["package_version"] = _capped(package.version, _LONGEST_ASKED) or None
        record["download"] = package.is_download and request.method == "GET"
    return record


def close_record(
    record_id: str,
    address: Address | None,
    up: int,
    down: int,
    seconds: float,
    client: str | None = None,
    host: str | None = None,
    status: int | None = None,
    sandbox: str | None = None,
) -> Record:
    return {
        "v": FORMAT_VERSION,
        "time": timestamp(),
        "event": "close",
        "id": record_id,
        "address": None if address is None else address_text(address),
        "bytes_up": up,
        "bytes_down": down,
        "duration_ms": round(seconds * 1000),
        "client": client,
        "host": host,
        "status": status,
        "sandbox": sandbox,
    }
