"""The command's variables: a few harmless ones of the user's, those asked for, and the guard's."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from egressguard.config.variables import captured_variables, client_variables
from egressguard.core.policy.model import Policy
from egressguard.core.policy.secrets import PLACEHOLDER
from egressguard.jail import PROGRAM, PROXY, TRUST
from egressguard.jail.mirrors import mirror_variables
from egressguard.jail.options import Options
from egressguard.jail.own_files import credentials
from egressguard.jail.paths import homes
from egressguard.jail.plan import Plan

_HARMLESS = re.compile(r"TERM|COLORTERM|NO_COLOR|TZ|GIT_(?:AUTHOR|COMMITTER)_(?:NAME|EMAIL)")
# An image has its own users, shells and locales.
_HARMLESS_IN_THE_JAIL = re.compile(rf"{_HARMLESS.pattern}|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_[A-Z]+")
# A shorter secret would be found in other values by chance.
_SHORTEST_SOUGHT = 8


def secret_values(policy: Policy, files: Iterable[Path]) -> set[str]:
    """The policy's secrets, from its variables and from `files`."""
    values = {os.environ.get(name, "") for each in credentials(policy) for name in each.secret_variables}
    for path in filter(os.path.isfile, files):
        if os.access(path, os.R_OK):
            with path.open("rb") as file:
                values.add(os.fsdecode(file.read(16 * 1024).removeprefix(b"\xef\xbb\xbf").strip()))
    return values - {""}


def _holds(value: str, secrets: Iterable[str]) -> bool:
    return any(value == secret or (len(secret) >= _SHORTEST_SOUGHT and secret in value) for secret in secrets)


def without_secret_files(plan: Plan, secrets: set[str]) -> Plan:
    """A setting that is copied into the jail, such as a mirror's URL, may hold a secret of the policy."""
    files, home_files = _without_secrets(plan.files, secrets), _without_secrets(plan.home_files, secrets)
    left_out = [path for path in plan.files if path not in files]
    left_out += [homes()[0] / name for name in plan.home_files if name not in home_files]
    notices = [f"{path} holds a secret of the policy, so the jail gets no copy." for path in left_out]
    return replace(plan, files=files, home_files=home_files, notices=(*plan.notices, *notices))


def _without_secrets[K](files: Mapping[K, bytes], secrets: set[str]) -> dict[K, bytes]:
    return {name: content for name, content in files.items() if not _holds(os.fsdecode(content), secrets)}


def environment(
    plan: Plan,
    policy: Policy,
    secrets: set[str],
    options: Options,
    say: Callable[[str], None],
) -> dict[str, str]:
    harmless = _HARMLESS if options.image else _HARMLESS_IN_THE_JAIL
    names = {name for each in credentials(policy) for name in each.secret_variables}
    variables = {name: os.environ[name] for name in os.environ.keys() - names if harmless.fullmatch(name)}
    variables |= {name: PLACEHOLDER for each in credentials(policy) for name in each.variables}
    variables |= {**plan.variables, "PWD": str(plan.view.work)}
    if not options.image:
        variables |= {"HOME": str(homes()[0]), "PATH": os.environ.get("PATH", os.defpath)}
    variables["EGRESSGUARD_PROTECT"] = os.pathsep.join(dict.fromkeys(map(str, plan.protected)))
    proxy = "http://{}:{}".format(*PROXY)
    if options.image:
        # The image's own stores lack the CA, and it may have no Python for ssh's relay.
        variables |= client_variables(proxy, TRUST)
    elif options.no_capture:
        variables |= client_variables(proxy, TRUST, f"{PROGRAM} relay --stdio")
    else:
        variables |= captured_variables(proxy, TRUST)

    mirrors = mirror_variables(homes()[0], plan.view.visible)
    variables |= {name: value for name, value in mirrors.items() if not _holds(value, secrets)}
    for name, given in options.env:
        value = os.environ.get(name) if given is None else given
        if value is None:
            say(f"--env {name}: it is not set, so it is left out.")
        elif _holds(value, secrets):
            variables[name] = PLACEHOLDER
            say(f"--env {name}: it holds a secret of the policy, so the jail gets a placeholder.")
        else:
            variables[name] = value
    if not options.image:
        variables["PATH"] = os.path.dirname(PROGRAM) + os.pathsep + variables["PATH"]
    return variables
