"""The settings and the variables of a run's own guard."""

import os
from pathlib import Path

import click

from egressguard.config.places import store_of_runs
from egressguard.config.settings import StartError, declared
from egressguard.jail import NEVER_ROTATED
from egressguard.jail.options import Options, store_file
from egressguard.jail.view import View
from egressguard.serve.events import GivenSettings


def guard_settings(options: Options, name: str, *, rotates_log: bool) -> GivenSettings:
    """The run's options come first, and then the variables of `serve`. Raises StartError or BadValue."""
    settings = _from_variables()
    # The run's presets are among what it allows.
    settings.pop("preset", None)
    direct = list(options.upstream_direct)
    if options.forward and (options.upstream_proxy or settings.get("upstream_proxy")):
        # Otherwise the parent proxy would be asked for a forwarded port.
        direct.append("127.0.0.1")
    chosen: dict[str, bool | str | list[str] | Path | None] = {
        "run": name,
        "policy": options.policy,
        "allow": options.allowed(),
        "report": options.report,
        "profile_rules": list(options.profile_rules),
        "login_owners": list(options.login_owners),
        "unasked": list(options.unasked),
        "ask": options.ask,
        "ask_command": options.ask_command,
        "admin": options.admin or "off",
        "log": options.log,
        "state": options.state,
        # The guard does not run in the working directory, so it needs a file's whole path.
        "store": store_file() or settings.get("store") or store_of_runs(options.state),
        "dns": list(options.dns),
        "limit": list(options.limit),
        "always_bundle": True,
        "upstream_ca": options.upstream_ca,
        "upstream_proxy": options.upstream_proxy,
        "upstream_resolves": options.upstream_resolves,
        "upstream_direct": direct,
    }
    if not rotates_log:
        chosen |= {"log_rotate": f"{NEVER_ROTATED}B", "log_budget": "none"}
    for setting, value in chosen.items():
        if value:
            settings[setting] = str(value) if isinstance(value, Path) else value
    return settings


def _from_variables() -> GivenSettings:
    settings: GivenSettings = {}
    for name, setting in declared():
        variable = f"EGRESSGUARD_{name.upper()}"
        if not (text := os.environ.get(variable)):
            continue
        if setting.read:
            settings[name] = text.replace(",", " ").split() if setting.repeatable else text
            continue
        try:
            settings[name] = click.BOOL(text) is True
        except click.BadParameter:
            raise StartError(f"the guard did not start: {variable} must be true or false.") from None
    return settings


def guard_variables(view: View) -> dict[str, str]:
    """The jail must not be able to supply the programs that --ask-command and a `from_command` run."""
    folders = [each for each in os.get_exec_path() if os.path.isabs(each) and not view.changeable(Path(each))]
    return {**os.environ, "PATH": os.pathsep.join(folders) or os.defpath}
