"""Values as they are written in the messages between the supervisor and its workers."""

from dataclasses import astuple
from ipaddress import ip_address
from typing import Any

from egressguard.asking.approvals import Answer, Change, Subject
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.identity import Source
from egressguard.core.wire.attempt import Sandbox
from egressguard.log.recorder import Refused


def write_caller(caller: Refused) -> list[str | None]:
    client, source, sandbox = caller
    return [client, source.listener, None if source.address is None else str(source.address), sandbox]


def read_caller(fields: list[Any]) -> tuple[Any, Source, str | None]:
    client, listener, address, sandbox = fields
    return client, Source(listener, None if address is None else ip_address(address)), sandbox


def write_subject(subject: Subject) -> list[object]:
    return [write_caller(subject.sandbox), subject.host, subject.port]


def read_subject(fields: list[Any]) -> Subject:
    sandbox, host, port = fields
    return Subject(Sandbox(*read_caller(sandbox)), Hostname(host), port)


def write_change(change: Change) -> list[object]:
    return [write_subject(change.subject), change.answer and astuple(change.answer), change.waiting]


def read_change(fields: list[Any]) -> Change:
    subject, answer, waiting = fields
    return Change(read_subject(subject), answer and Answer(*answer), waiting)
