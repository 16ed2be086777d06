"""`egressguard check URL...`: explaining URLs with the code that decides live."""

import sys
from collections.abc import Iterable, Iterator

import click

from egressguard.core.policy.hosts import Address, Host, read_host
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.text import printable, quoted
from egressguard.core.policy.verdict import Verdict
from egressguard.log.record import Record, decision_record, encode
from egressguard.policy_file.dry_run import read_question
from egressguard.tools.authoring.checking import check_url

type Resolution = tuple[Host, list[Address]]


def read_resolution(text: str) -> Resolution:
    name, _, listed = text.partition("=")
    hosts = [read_host(each.strip()) for each in listed.split(",")] if listed else []
    addresses = [host for host in hosts if not isinstance(host, str)]
    if not hosts or len(addresses) < len(hosts):
        raise BadValue(f"{quoted(text)} is not NAME=IP", "Write it like api.example.com=192.0.2.1")
    return read_host(name), addresses


def explain_urls(
    policy: Policy, client: str, urls: Iterable[str], resolutions: Iterable[Resolution], as_json: bool
) -> bool:
    """Prints a line for each URL. Returns whether any is refused."""
    addresses: dict[Host, list[Address]] = {}
    for host, more in resolutions:
        addresses.setdefault(host, []).extend(more)
    refused = False
    for url in _expand(urls):
        record, explanation = _explain(policy, client, url, addresses)
        refused |= record["decision"] == Decision.DENY
        click.echo(encode(record).decode().rstrip() if as_json else explanation)
    return refused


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
    record, request, verdict = check_url(policy, client, question, known.get(question.request.host, ()))

    facts = [str(verdict.reason)] if verdict.reason else []
    if verdict.detail:
        facts.append(verdict.detail)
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
