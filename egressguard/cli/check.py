"""`egressguard check`: validate a policy, and explain URLs with the code that decides live."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from egressguard.audit.record import Record, decision_record
from egressguard.audit.writer import encode
from egressguard.cli.options import BAD_INPUT, FAILED_CHECK, Read, fail, json_option, policy_option
from egressguard.gate.loading import load_policy
from egressguard.gate.places import default_policy
from egressguard.gate.secrets import missing_secrets
from egressguard.policy.decision import Verdict
from egressguard.policy.dry_run import dry_run, read_question
from egressguard.policy.hosts import Address, Host, read_host
from egressguard.policy.model import DEFAULT_CLIENT, Policy
from egressguard.policy.problems import BadValue, PolicyError, Problem
from egressguard.policy.reasons import Decision, Reason
from egressguard.policy.text import printable, quoted


def _read_resolution(text: str) -> tuple[Host, list[Address]]:
    name, _, listed = text.partition("=")
    hosts = [read_host(each.strip()) for each in listed.split(",")] if listed else []
    addresses = [host for host in hosts if not isinstance(host, str)]
    if not hosts or len(addresses) < len(hosts):
        raise BadValue(f"{quoted(text)} is not NAME=IP", "Write it like api.example.com=192.0.2.1")
    return read_host(name), addresses


@click.command()
@click.argument("urls", nargs=-1, metavar="[URL]...")
@policy_option
@click.option("--client", default=DEFAULT_CLIENT, metavar="NAME", help="Judge as this client.")
@click.option(
    "--resolve",
    "resolutions",
    type=Read("NAME=IP", _read_resolution),
    multiple=True,
    help="Judge a name as if it had this address. Repeatable.",
)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--no-secrets", is_flag=True, help="Do not require the secrets of `credential` entries to be here."
)
@json_option
def command(
    urls: tuple[str, ...],
    policy_path: Path | None,
    client: str,
    resolutions: tuple[tuple[Host, list[Address]], ...],
    strict: bool,
    no_secrets: bool,
    as_json: bool,
) -> None:
    """Validate a policy, run its tests, and explain what it decides for each URL. Nothing is sent.

    A URL may have a method before it ("POST https://host/path") or be a bare host:port.
    With -, URLs are read from standard input.
    """
    path = policy_path or default_policy()
    policy = _load(path, no_secrets, as_json and not urls)
    if client != DEFAULT_CLIENT and client not in policy.clients:
        fail(f"the policy has no client {quoted(client)}. It has: {', '.join(policy.clients) or 'none'}.")
    warnings: list[Problem] = []
    failed = bool(policy.failed_tests) or (strict and bool(warnings))

    if as_json and not urls:
        click.echo(json.dumps(_report(policy, [*policy.failed_tests], warnings)))
    else:
        for label, problems in (("failed", policy.failed_tests), ("warning", warnings)):
            for problem in problems:
                click.echo(f"{label}: {problem}", err=True)
    if not urls and not as_json:
        click.echo(f"{path}: {_summary(policy, len(warnings))}")

    addresses: dict[Host, list[Address]] = {}
    for host, more in resolutions:
        addresses.setdefault(host, []).extend(more)
    for url in _expand(urls):
        record, explanation = _explain(policy, client, url, addresses)
        failed |= record["decision"] == Decision.DENY
        click.echo(encode(record).decode().rstrip() if as_json else explanation)
    sys.exit(FAILED_CHECK if failed else 0)


def _load(path: Path, no_secrets: bool, as_json: bool) -> Policy:
    try:
        policy = load_policy(path)
        if not no_secrets and (problems := missing_secrets(policy, path.parent)):
            raise PolicyError(problems)
    except PolicyError as error:
        if as_json:
            click.echo(json.dumps(_report(None, error.problems, [])))
            sys.exit(BAD_INPUT)
        fail(error)
    return policy


def _report(policy: Policy | None, errors: list[Problem], warnings: list[Problem]) -> dict[str, object]:
    def listed(problems: list[Problem]) -> list[dict[str, object]]:
        return [
            {"file": p.place.file, "line": p.place.line, "message": p.message, "mend": p.mend}
            for p in problems
        ]

    return {
        "valid": policy is not None,
        "policy": policy and policy.sha256,
        "mode": policy and policy.mode,
        "entries": policy and len(policy.rules),
        "tests": policy and policy.tests_run,
        "errors": listed(errors),
        "warnings": listed(warnings),
    }


def _summary(policy: Policy, warnings: int) -> str:
    passed = policy.tests_run - len(policy.failed_tests)
    return (
        f"valid. Entries: {len(policy.rules):,} allow, {len(policy.top.deny):,} deny. Mode: {policy.mode}. "
        f"Tests: {passed} of {policy.tests_run} pass. Warnings: {warnings}. Hash: {policy.sha256[:12]}."
    )


def _expand(urls: Iterable[str]) -> Iterator[str]:
    for url in urls:
        if url != "-":
            yield url
            continue
        for raw in sys.stdin.buffer:
            line = raw.decode("utf-8-sig", "backslashreplace").strip()
            if line and not line.startswith("#"):
                yield line


def _explain(policy: Policy, client: str, url: str, known: dict[Host, list[Address]]) -> tuple[Record, str]:
    try:
        question = read_question(url)
    except BadValue as error:
        verdict = Verdict(Decision.DENY, Reason.INVALID_REQUEST)
        record = decision_record(
            verdict, None, record_id=None, policy=policy.sha256, client=client, detail=error.message
        )
        return record, f"deny  {verdict.reason}: {error}"
    addresses = known.get(question.request.host, ())
    request, verdict = dry_run(policy.scope(client), question.request, time.time(), addresses)
    record = decision_record(
        verdict, request, record_id=None, policy=policy.sha256, client=client, asked=question.asked
    )

    facts = [str(verdict.reason)] if verdict.reason else []
    if verdict.rule:
        link = "by" if verdict.decision is Decision.ALLOW else "see"
        facts.append(f"{link} {verdict.rule.label} at {verdict.rule.place}")
    if verdict.addresses:
        facts.append(f"{', '.join(map(str, verdict.addresses))} is {verdict.address_class}")
    elif verdict.passes:
        facts.append("addresses not judged")
    if verdict.passes and request.secure:
        facts.append("decrypted")
    return record, printable(f"{verdict.decision:<5} {url}: {'; '.join(facts)}")
