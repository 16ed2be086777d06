"""`egressguard check`: validate and lint a policy, and show what it decides."""

import json
import sys
import time
from pathlib import Path

import click

from egressguard.cli.against import report_against
from egressguard.cli.check_urls import Resolution, explain_urls, read_resolution
from egressguard.cli.options import BAD_INPUT, FAILED_CHECK, Read, fail, json_option, path_type, policy_option
from egressguard.config.places import default_policy
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.problems import BadValue, PolicyError, Problem
from egressguard.decrypt.secrets.reading import missing_secrets
from egressguard.policy_file.loading import SCHEMA_FILE, policy_from, read_file
from egressguard.policy_file.modes import mode_of, reporting_clients
from egressguard.tokens.keys import key_problems
from egressguard.tools.authoring.checking import require_client
from egressguard.tools.authoring.effective import effective_json, effective_lines
from egressguard.tools.authoring.lint.findings import lint
from egressguard.tools.authoring.lint.ways_out import advice
from egressguard.tools.authoring.presets import catalogue

_MOST_REPEATED = 100_000


@click.command()
@click.argument("urls", nargs=-1, metavar="[URL]...")
@policy_option
@click.option("--client", metavar="NAME", help="Judge as this client.")
@click.option(
    "--resolve",
    "resolutions",
    type=Read("NAME=IP", read_resolution),
    multiple=True,
    help="Judge a name as if it had this address. Repeatable.",
)
@click.option("--strict", is_flag=True, help="Fail on warnings too, except those marked as advice.")
@click.option("--effective", is_flag=True, help="Print every entry in force, and where it came from.")
@click.option(
    "--against",
    "log",
    type=path_type("LOG"),
    help="Show what this policy would change about a log's traffic.",
)
@click.option("--presets", "list_presets", is_flag=True, help="List the presets. Needs no policy.")
@click.option("--schema", is_flag=True, help="Print the policy file's JSON Schema. Needs no policy.")
@click.option(
    "--no-secrets", is_flag=True, help="Do not require the policy's secrets and key files to be here."
)
@json_option
def command(
    urls: tuple[str, ...],
    policy_path: Path | None,
    client: str | None,
    resolutions: tuple[Resolution, ...],
    strict: bool,
    effective: bool,
    log: Path | None,
    list_presets: bool,
    schema: bool,
    no_secrets: bool,
    as_json: bool,
) -> None:
    """Validate and lint a policy, run its tests, and explain what it decides for each URL. Nothing is sent.

    A URL may have a method before it ("POST https://host/path") or be a bare host:port.
    An operation may follow it: "https://host/acme/app push refs/heads/main", or fetch, delete REF, query,
    mutation NAME, subscription, tool NAME, hosted_tool TYPE, remote_url or package NAME[==VERSION].
    With -, URLs are read from standard input.
    """
    if sum(map(bool, (urls, effective, log, list_presets, schema))) > 1:
        raise click.UsageError("Give only one of URLs, --effective, --against, --presets and --schema.")
    if log and (client or resolutions):
        raise click.UsageError("--against takes clients and addresses from the log, not from flags.")
    if schema:
        click.echo(SCHEMA_FILE.read_bytes(), nl=False)
        return
    if list_presets:
        _list_presets(as_json)
        return

    path, now = policy_path or default_policy(), time.time()
    about_the_policy = not urls and not log
    data, policy, warnings = _load(path, no_secrets, as_json and about_the_policy)
    try:
        require_client(policy, DEFAULT_CLIENT if client is None else client)
    except BadValue as error:
        fail(str(error))
    if effective and not client and len(policy.clients) > 1 and _shared_size(policy) > _MOST_REPEATED:
        fail(
            f"--effective would repeat over {_MOST_REPEATED:,} shared entries and paths for "
            f"{len(policy.clients):,} clients. Choose one with --client NAME."
        )
    warnings += lint(policy, data, str(path), now)
    notes = advice(policy, now) if about_the_policy else []
    failed = bool(policy.failed_tests) or (strict and bool(warnings))

    if as_json and about_the_policy:
        report = _report(policy, [*policy.failed_tests], warnings)
        report["advice"] = _listed(notes)
        if effective:
            report["effective"] = effective_json(policy, client, now)
        click.echo(json.dumps(report))
    else:
        for label, problems in (
            ("failed", policy.failed_tests),
            ("warning", warnings),
            ("warning (advice only)", notes),
        ):
            for problem in problems:
                click.echo(f"{label}: {problem}", err=True)
        if effective:
            click.echo("\n".join(effective_lines(policy, client, now)))
        if about_the_policy:
            click.echo(f"{'# ' if effective else ''}{path}: {_summary(policy, len(warnings))}")

    if log:
        failed |= report_against(policy, log, as_json)
    failed |= explain_urls(policy, client or DEFAULT_CLIENT, urls, resolutions, as_json)
    sys.exit(FAILED_CHECK if failed else 0)


def _shared_size(policy: Policy) -> int:
    """How many entries and paths --effective would print if it repeated the top level for each client."""
    top = policy.top
    entries = sum(1 + len(rule.paths or ()) + len(rule.addresses or ()) for rule in top.written)
    return len(policy.clients) * (entries + len(top.deny) + len(top.treat_as_public))


def _list_presets(as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"presets": [preset.as_json() for preset in catalogue()]}))
    else:
        click.echo("\n\n".join("\n".join(preset.lines()) for preset in catalogue()))


def _load(path: Path, no_secrets: bool, as_json: bool) -> tuple[bytes, Policy, list[Problem]]:
    try:
        data = read_file(path)
        policy = policy_from(data, str(path))
        errors, warnings = ([], []) if no_secrets else _missing_files(policy, path.parent)
        if errors:
            raise PolicyError(errors)
    except PolicyError as error:
        if as_json:
            click.echo(json.dumps(_report(None, error.problems, [])))
            sys.exit(BAD_INPUT)
        fail(error)
    return data, policy, warnings


def _missing_files(policy: Policy, folder: Path) -> tuple[list[Problem], list[Problem]]:
    """Errors and warnings about the secrets and keys that the policy names."""
    errors, warnings = key_problems(policy, folder)
    return missing_secrets(policy, folder) + errors, warnings


def _listed(problems: list[Problem]) -> list[dict[str, object]]:
    return [
        {"file": p.place.file, "line": p.place.line, "message": p.message, "mend": p.fix} for p in problems
    ]


def _report(policy: Policy | None, errors: list[Problem], warnings: list[Problem]) -> dict[str, object]:
    return {
        "valid": policy is not None,
        "policy": policy and policy.sha256,
        "mode": policy and policy.mode,
        "report_clients": policy and reporting_clients(policy),
        "entries": policy and _entries(policy),
        "tests": policy and policy.tests_run,
        "errors": _listed(errors),
        "warnings": _listed(warnings),
    }


def _entries(policy: Policy) -> int:
    """The number of allow entries. A preset's entry counts once, however many clients use the preset."""
    return len({(rule.place, rule) for rule in policy.rules})


def _summary(policy: Policy, warnings: int) -> str:
    passed = policy.tests_run - len(policy.failed_tests)
    return (
        f"valid. Entries: {_entries(policy):,} allow, {len(policy.top.deny):,} deny. "
        f"Mode: {mode_of(policy)}. "
        f"Tests: {passed} of {policy.tests_run} pass. Warnings: {warnings}. Hash: {policy.sha256[:12]}."
    )
