"""`egressguard env`: the variables that a sandbox needs."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import click
from click.core import ParameterSource

from egressguard.cli.options import Read, fail, json_option, policy_option
from egressguard.config.places import default_policy, default_state
from egressguard.config.trust import BUNDLE_FILE, SANDBOX_FOLDER, public_folder
from egressguard.config.variables import DEFAULT_PROXY, SSH_RELAY, client_variables
from egressguard.core.policy.hosts import authority, read_authority
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.policy.secrets import PLACEHOLDER
from egressguard.core.policy.text import printable, quoted
from egressguard.policy_file.loading import load_policy


def _read_proxy(text: str) -> str:
    """Normalises the proxy's URL to a form that all programs accept.

    No message repeats it, because it may hold a token.
    """
    fix = f"Write it like {DEFAULT_PROXY} or http://NAME:TOKEN@127.0.0.1:3128"
    if text.startswith("unix:"):
        raise BadValue("clients cannot use a Unix socket", "Run `egressguard relay`, and give its address")
    scheme, separator, rest = text.strip().partition("://")
    if separator and scheme.lower() != "http":
        raise BadValue("the proxy's URL does not start with http://", fix)
    userinfo, at, location = (rest if separator else scheme).removesuffix("/").rpartition("@")
    try:
        host, port = read_authority(location)
    except BadValue:
        raise BadValue("the proxy's URL has no valid host and port", fix) from None
    if port is None:
        raise BadValue("the proxy's URL has no port, and clients assume different ones", fix)
    user, _, token = (quote(unquote_to_bytes(os.fsencode(part)), "") for part in userinfo.partition(":"))
    if not at:
        return f"http://{authority(host, port)}"
    if not (user and token):
        raise BadValue("some clients send a token only with a name before it", fix)
    return f"http://{user}:{token}@{authority(host, port)}"


def _read_folder(text: str) -> str:
    if not text or not text.isprintable():
        raise BadValue(f"{quoted(text)} cannot be put in a variable", f"Name a folder, like {SANDBOX_FOLDER}")
    folder = os.path.abspath(os.path.expanduser(text))
    if os.path.isfile(folder):
        raise BadValue(f"{quoted(text)} is a file", f"Name the folder that holds {BUNDLE_FILE}")
    return folder


def _find_trust() -> str | None:
    state = Path(os.environ.get("EGRESSGUARD_STATE") or default_state()).expanduser().absolute()
    folders = (Path(SANDBOX_FOLDER), public_folder(state))
    return next((str(folder) for folder in folders if os.path.isfile(folder / BUNDLE_FILE)), None)


def _find_relay() -> str:
    if shutil.which("egressguard"):
        return SSH_RELAY
    # -P: git runs this in a work tree, whose files must not be imported.
    return f"{shlex.quote(sys.executable)} -P -m {SSH_RELAY}"


def _warn_about(trust: str, variables: dict[str, str]) -> None:
    if "WGETRC" in variables:
        return
    if os.path.isdir(trust) and not os.path.isfile(Path(trust, BUNDLE_FILE)):
        problem = f"there is no {BUNDLE_FILE} in {printable(trust)}. Name the guard's STATE/public folder"
    else:
        problem = f"wget and apt cannot use the CA in {printable(trust)}. Mount it at {SANDBOX_FOLDER}"
    click.echo(f"egressguard: warning: {problem}.", err=True)


def _placeholders(named: Path | None) -> dict[str, str]:
    """The placeholder variables of the policy's credentials.

    A missing policy is an error only if --policy named it, because a sandbox has none.
    """
    if not (named or os.path.exists(default_policy())):
        return {}
    try:
        rules = load_policy(named or default_policy()).rules
    except PolicyError as error:
        if click.get_current_context().get_parameter_source("policy_path") is ParameterSource.COMMANDLINE:
            fail(error)
        click.echo(f"egressguard: warning: no placeholders are set. {error}", err=True)
        return {}
    return {name: PLACEHOLDER for rule in rules for each in rule.credentials for name in each.variables}


@click.command(epilog='In a shell: eval "$(egressguard env)"')
@click.option(
    "--proxy",
    type=Read("URL", _read_proxy),
    default=DEFAULT_PROXY,
    show_default=True,
    help="The guard as the sandbox reaches it, with NAME:TOKEN@ if the client has a token.",
)
@click.option(
    "--trust",
    type=Read("DIR", _read_folder),
    help=f"The guard's STATE/public folder as the sandbox sees it.  [default: {SANDBOX_FOLDER} or your own "
    "guard's, if it holds a bundle; none with --format docker]",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["shell", "docker", "json"], case_sensitive=False),
    help="For eval, for docker run --env-file, or as one object.  [default: shell]",
)
@policy_option
@json_option
def command(proxy: str, trust: str | None, form: str | None, policy_path: Path | None, as_json: bool) -> None:
    """Print the variables that a sandbox needs, with a placeholder for each credential of the policy."""
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"--json and --format {form} ask for different things.")
    if form == "docker":
        # This machine's paths mean nothing in a container.
        variables = client_variables(proxy, trust, SSH_RELAY)
    else:
        trust = trust or _find_trust()
        variables = client_variables(proxy, trust, _find_relay())
    variables = _placeholders(policy_path) | variables
    if trust:
        _warn_about(trust, variables)
    if as_json or form == "json":
        click.echo(json.dumps(variables, indent=2))
        return
    for name, value in variables.items():
        # Docker takes the rest of the line as it stands: quotes would become part of the value.
        click.echo(f"{name}={value}" if form == "docker" else f"export {name}={shlex.quote(value)}")
