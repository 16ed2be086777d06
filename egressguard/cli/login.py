"""`egressguard login`: sign in once for every project, and list or remove the stored sign-ins."""

import json
import os
import shlex
import tempfile
from contextlib import chdir
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from egressguard.cli.options import FAILED_CHECK, fail, json_option
from egressguard.cli.run import command as run
from egressguard.cli.run import exit_on_errors, given_flags
from egressguard.config.settings import read_state
from egressguard.core.policy.text import printable, quoted
from egressguard.decrypt.logins.store import LoginStore, SignIn
from egressguard.jail.flags import FLAGS, read_options
from egressguard.jail.home import lasting_home, record_of
from egressguard.jail.launch import launch
from egressguard.jail.logins import keep_for_every_home, profile_owner
from egressguard.jail.options import Options
from egressguard.jail.profiles import Given, Profile, SignInStep, known_profiles
from egressguard.tools.review.factory import make_page
from egressguard.workspace import files

_FLAGS_OF_RUN = (
    *("policy", "allow", "client", "log", "state", "dns"),
    *("upstream_ca", "upstream_proxy", "upstream_resolves", "upstream_direct"),
)


@click.command(params=[each for each in run.params if each.name in _FLAGS_OF_RUN])
@click.argument("name", metavar="PROFILE", required=False)
@click.option("--list", "listing", is_flag=True, help="List the stored sign-ins.")
@click.option("--remove", is_flag=True, help="Delete the tokens of PROFILE, or of one ID from --list.")
@json_option
@click.pass_context
def command(
    context: click.Context, /, name: str | None, listing: bool, remove: bool, as_json: bool, **values: Any
) -> None:
    """Sign in to an agent once, for every project. It runs in an empty jail, and its tokens stay outside."""
    if listing == bool(name) or (listing and remove) or (as_json and not listing):
        raise click.UsageError(
            "Give a PROFILE, --list with or without --json, or --remove and what to remove."
        )
    on_the_line, from_variables = given_flags(context, values)
    try:
        with exit_on_errors():
            if name is None:
                _list(_store([*from_variables, *on_the_line]), as_json)
            elif remove:
                _remove(_store([*from_variables, *_flags_of_profile(name), *on_the_line]), name)
            else:
                # The command is a placeholder until the profile has been read.
                _sign_in(name, read_options([name], [("profile", name), *on_the_line], from_variables))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}.")


def _store(flags: list[Given]) -> LoginStore:
    return LoginStore(read_state(dict(flags).get("state") or ""))


def _flags_of_profile(name: str) -> list[Given]:
    """Empty for an ID, and for a profile that is gone. Raises BadValue or PolicyError."""
    profile = Profile()
    if any(path.stem == name for path in known_profiles()):
        profile.add(name, FLAGS)
    return profile.flags


def _sign_in(name: str, options: Options) -> None:
    if not options.sign_ins:
        fail(f"{options.profiles[0]} has no `sign_in`, so there is nothing to sign in to.")
    step = options.sign_ins[0]
    # No name that --home accepts has an @.
    home = lasting_home(options.state, f"login@{os.urandom(8).hex()}")
    try:
        with tempfile.TemporaryDirectory(prefix="login-", ignore_cleanup_errors=True) as empty, chdir(empty):
            status = launch(_in_empty_jail(options, name, step, home), make_page)
        content = files.read(home / step.file)
    finally:
        files.remove_tree(home)
        files.remove(record_of(home))
    if not keep_for_every_home(LoginStore(options.state).of(profile_owner(name)), step.file, content):
        cause = f"`{shlex.join(step.command)}` left no stand-in in ~/{step.file}"
        fail(f"you are not signed in: {cause}.", status or FAILED_CHECK)
    click.echo(f"egressguard: you are signed in, in every project that uses the profile {name}.", err=True)


def _in_empty_jail(options: Options, name: str, step: SignInStep, home: Path) -> Options:
    """What this jail writes is copied into every home, so it gets nothing that another jail has written."""
    return replace(
        options,
        command=step.command,
        login_owners=[profile_owner(name)],
        home=home.name,
        files={file: content for file, content in options.files.items() if file != step.file},
        share=(),
        mount=[each for each in options.mount if not each.writable],
        no_overlay=True,
        apply=False,
        include=(),
        hide=(),
    )


def _list(store: LoginStore, as_json: bool) -> None:
    rows = [_row(each) for each in sorted(store, key=lambda each: each.created)]
    if as_json:
        click.echo(json.dumps(rows))
    elif not rows:
        click.echo("No sign-in is stored.")
    else:
        width = max(len("LOGIN"), *(len(row["login"]) for row in rows))
        for row in [{"id": "ID", "login": "LOGIN", "created": "SIGNED IN", "owner": "BELONGS TO"}, *rows]:
            click.echo(
                printable(f"{row['id']:8}  {row['login']:{width}}  {row['created']:20}  {row['owner']}")
            )


def _row(sign_in: SignIn) -> dict[str, str]:
    return {
        "id": sign_in.short_id,
        "login": sign_in.login,
        "token_url": sign_in.token_url,
        "owner": sign_in.owner,
        "created": f"{datetime.fromtimestamp(sign_in.created, UTC):%Y-%m-%dT%H:%M:%SZ}",
    }


def _remove(store: LoginStore, name: str) -> None:
    chosen = [each for each in store if each.owner == profile_owner(name) or each.short_id == name]
    if not chosen:
        fail(f"no stored sign-in has the profile or ID {quoted(name)}. --list shows them.", FAILED_CHECK)
    for sign_in in chosen:
        sign_ins = store.of(sign_in.owner)
        # A refresh that is under way would otherwise store it again.
        with sign_ins.locked():
            sign_ins.remove(sign_in)
        click.echo(printable(f"Removed {sign_in.short_id}, the {sign_in.login} sign-in of {sign_in.owner}."))
    click.echo("The provider was not told. To end the session there too, use your account's settings.")
