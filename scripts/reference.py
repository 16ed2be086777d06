"""Writes the generated blocks of docs/commands.md and docs/reference.md. Run it with `make docs`.

Names, defaults and help texts come from the code. The meanings that the code lacks are below, and `explain`
stops if they name anything more or less than the code does.
"""

import argparse
import asyncio
import re
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import click
from prometheus_client.parser import text_string_to_metric_families

from egressguard.cli.main import COMMANDS, egressguard
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.verdict import Verdict
from egressguard.core.settings import Limits
from egressguard.log.metrics import Metrics, Snapshot
from egressguard.log.record import close_record, decision_record, event_record

DOCS = Path(__file__).parent.parent / "docs"

REASONS = {
    "host_not_allowed": "The name or address is not listed, or is denied",
    "port_not_allowed": "The host is listed, but not this port",
    "address_not_allowed": "The name is listed, but none of its addresses passes",
    "host_mismatch": "A request's `Host` names another host or port than its connection",
    "method_not_allowed": "The entry's `methods` do not allow the request",
    "path_not_allowed": "The entry's `paths` do not allow the request",
    "operation_not_allowed": "A push, mutation or tool is not allowed",
    "secret_in_request": "The request holds one of the policy's `secrets`",
    "upload_limit_exceeded": "An `upload_limit` is used up",
    "rate_limit_exceeded": "A `rate_limit` is used up. `Retry-After` says how long to wait",
    "client_not_allowed": "The caller is unknown, or its token is wrong, expired or revoked",
    "sni_mismatch": "The TLS server name is missing or is not the host. The caller gets a TLS alert",
    "protocol_not_allowed": "The entry does not allow this protocol or upgrade",
    "invalid_request": "The request is malformed, too slow (408) or too large (413, 431)",
    "authentication_required": "A token is needed, and none came",
    "too_many_connections": "The client's share of a resource is used up",
    "log_unavailable": "The log cannot be written",
    "store_unavailable": "The store of budgets does not answer",
    "internal_error": "The guard failed, and so refused the request",
    "dns_failure": "The name could not be resolved",
    "connect_failure": "The origin could not be reached, timed out (504) or sent a bad response",
    "upstream_tls_failure": "TLS to the origin failed, for example over its certificate",
    "client_tls_failure": "The caller left a decrypted connection unused. It may not trust the CA",
}
FIELDS = {
    "id": "Names the tunnel or plain request, in all of its records",
    "decision": "`allow`, `deny`, `would_deny` (in report mode) or `error`",
    "reason": "One of the [reasons](#reasons)",
    "client": "The client's name",
    "peer": "The caller's address and port, or `unix:` and the listener's name",
    "method": "The HTTP method. SOCKS5 counts as `CONNECT`",
    "asked": "The host as it was sent, cut at 256 bytes",
    "host": "The host as the guard read it",
    "port": "The port",
    "path": "The path without its query, cut at 512 bytes",
    "addresses": "The addresses that passed or, in a refusal, those that did not",
    "address_class": "`public`, or another [class of address](policy.md#addresses)",
    "rule": "The entry that decided, or `approval`",
    "policy": "The policy's hash",
    "detail": "An explanation for people, whose wording may change",
    "http_version": "The request's version of HTTP",
    "stream": "The number of the HTTP/2 stream",
    "protocol": "`tcp` if a tunnel held neither TLS nor HTTP",
    "sandbox": "The sandbox that a signed token names",
    "package": "Only under [`packages`](packages.md), like the next three: the name that was asked for",
    "package_version": "The version, or null for the package's index",
    "download": "Whether it asks for the release's own file",
    "needed_by": "On the guard's own request to an index, the id of the download that needed a date",
    "address": "The address that was connected to",
    "bytes_up": "Bytes sent to the origin",
    "bytes_down": "Bytes received from the origin",
    "duration_ms": "How long the connection lasted",
    "status": "The status of a plain request's response",
}
METRICS = {
    "egressguard_decisions_total": "Decisions, as in the log",
    "egressguard_rule_matches_total": "Decisions by the entry that made them",
    "egressguard_bytes_total": "Bytes `up` to origins and `down` from them, including open tunnels",
    "egressguard_open_connections": "Connections to the guard that are open",
    "egressguard_dns_seconds": "The time of look-ups that missed the cache",
    "egressguard_connect_seconds": "The time to connect to an origin",
    "egressguard_policy_info": "Always 1. The labels name the policy in force, and its top level's mode",
    "egressguard_report_mode": "1 for each client in report mode. The other clients have no series",
    "egressguard_dependency_failures_total": "Failures of the `upstream_proxy`, and of calls to the `store`",
    "egressguard_ca_expiry_timestamp_seconds": "When the CA expires. It is absent until a policy decrypts",
    "egressguard_policy_valid": "0 while the file is invalid and the last good policy is in force",
    "egressguard_log_writable": "0 while the log cannot be written and new requests are refused",
}
LIMITS = {
    "head_size": "The headers of a request or response, or a TLS ClientHello",
    "head_timeout": "The time that a caller has to send those",
    "body_size": "A body that is held to be judged. Other bodies may have any size",
    "work_time": "The [work on one message](#the-bound-on-work)",
    "connections": "Connections in all",
    "client_connections": "Connections of one client",
    "dns_timeout": "One look-up",
    "connect_timeout": "Connecting to an origin, or its TLS handshake",
    "idle_timeout": "The time that a connection may carry nothing",
    "drain_timeout": "The wait for open connections at shutdown",
    "handover_timeout": "The time that open connections may go on after SIGUSR2",
    "ask_timeout": "The wait for an answer under `--ask`",
}


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def explain(heading, facts, meanings):
    """A table with a row for each name in `facts`: the name, its facts and its meaning."""
    if differing := sorted(facts.keys() ^ meanings.keys()):
        raise SystemExit(f"scripts/reference.py and the code disagree about: {', '.join(differing)}")
    return table(heading, ([f"`{name}`", *facts[name], meaning] for name, meaning in meanings.items()))


def reasons():
    statuses = {reason.value: [str(reason.status)] for reason in Reason}
    return explain(["Reason", "Status", "Meaning"], statuses, REASONS)


def fields():
    records = [
        decision_record(Verdict(Decision.ALLOW), None, record_id=None, policy="", client=None),
        close_record("", None, 0, 0, 0),
    ]
    records[0] |= dict.fromkeys(("package", "package_version", "download", "needed_by"))
    names = {name for record in records for name in record} - event_record("").keys()
    events = {name: [", ".join(each["event"] for each in records if name in each)] for name in names}
    return explain(["Field", "In", "Meaning"], events, FIELDS)


def metrics():
    counts = Metrics(lambda: Snapshot(0, Counter(), "", "enforce", True, True, (), ["default"], 0))
    counts.declare(["default"])
    counts.count_decision(dict.fromkeys(("decision", "reason", "client", "address_class", "rule"), "any"))
    facts = {}
    for family in text_string_to_metric_families(asyncio.run(counts.render()).decode()):
        if family.name.startswith("egressguard_"):
            name = f"{family.name}_total" if family.type == "counter" else family.name
            labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
            facts[name] = [family.type, ", ".join(f"`{label}`" for label in labels)]
    return explain(["Metric", "Type", "Labels", "Meaning"], facts, METRICS)


def limit_text(name, value):
    if name.endswith("_size"):
        return f"{value >> 20}MiB" if value % 2**20 == 0 else f"{value >> 10}KiB"
    if name.endswith(("_time", "_timeout")):
        return f"{value // 60:g}m" if value % 60 == 0 else f"{value:g}s"
    return str(value)


def limits():
    defaults = {name: [limit_text(name, value)] for name, value in asdict(Limits()).items()}
    return explain(["Limit", "Default", "Bounds"], defaults, LIMITS)


def click_help(command):
    context = click.Context(command)
    usage = " ".join(command.collect_usage_pieces(context))
    options = [each for each in command.params if isinstance(each, click.Option)]
    flags = filter(None, (option.get_help_record(context) for option in options))
    return usage, [command.help, command.epilog], list(flags)


def argparse_help(command):
    """`relay` and `verify` also run without click. Their parser is caught as it is about to be used."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        command.callback(arguments=[])
    parser = parse.call_args.args[0]
    usage = (parser.usage or "[OPTIONS]").removeprefix("%(prog)s ")
    flags = [
        (f"{action.option_strings[-1]} {action.metavar or ''}".strip(), action.help)
        for action in parser._actions
        if action.dest != "help"
    ]
    return usage, [parser.description, parser.epilog], flags


def commands():
    parts, first_listed = [], {}
    for name in COMMANDS:
        command = egressguard.get_command(None, name)
        usage, texts, flags = (click_help if command.add_help_option else argparse_help)(command)
        text = " ".join(" ".join(filter(None, texts)).split())
        parts += [f"## {name}", f"`egressguard {name} {usage}`", text]
        # A flag that has the same help in several commands is explained once.
        rows, repeated = [], {}
        for flag, meaning in flags:
            owner = first_listed.setdefault((flag, meaning), name)
            if owner == name:
                rows.append([f"`{flag}`", " ".join(meaning.split())])
            else:
                repeated.setdefault(owner, []).append(f"`{flag.split()[0]}`")
        rows += [[", ".join(same), f"As for [`{owner}`](#{owner})."] for owner, same in repeated.items()]
        if rows:
            parts.append(table(["Flag", "Meaning"], rows))
    return "\n\n".join(parts)


PAGES = {"commands.md": [commands], "reference.md": [reasons, fields, metrics, limits]}


def generated(page):
    """The page's text, with each of its marked blocks made afresh."""
    text = (DOCS / page).read_text()
    for block in PAGES[page]:
        start, end = f"<!-- generated:{block.__name__} -->", f"<!-- /generated:{block.__name__} -->"
        before, _, after = re.split(f"{start}(.*){end}", text, flags=re.DOTALL)
        text = f"{before}{start}\n{block()}\n{end}{after}"
    return text


if __name__ == "__main__":
    for page in PAGES:
        (DOCS / page).write_text(generated(page))
