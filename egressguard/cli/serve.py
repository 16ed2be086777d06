"""`egressguard serve`: its flags. Those that the addon has too come from config/settings.py."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from egressguard.cli.options import FAILED_CHECK, Read, fail, policy_option
from egressguard.config.settings import Setting, StartError, declared, read_settings, read_workers
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.serve.banner import show_banner
from egressguard.serve.launch import Launch, Started
from egressguard.serve.listener import read_listen
from egressguard.serve.readiness import notify_ready
from egressguard.serve.serving import serve
from egressguard.tools.review.factory import make_page


def _read_mode(text: str) -> int:
    if not text or len(text) > 4 or text.strip("01234567"):
        raise BadValue("--socket-mode: this is not an octal file mode", "Write it like 660")
    return int(text, 8)


_ONLY_FOR_SERVE = {
    "listen": Setting(
        "[NAME=]HOST:PORT or [NAME=]unix:PATH. Repeatable.", "ADDRESS", str, "127.0.0.1:3128", repeatable=True
    ),
    "socket_mode": Setting("Permissions of Unix sockets.", "MODE", str, "660"),
    "workers": Setting(
        "Processes that serve, or auto for each core. With 0, SIGUSR2 cannot restart.", "N", str, "1"
    ),
    "quiet": Setting("Print only warnings and errors."),
}


def _flag(name: str, setting: Setting) -> click.Option:
    spelled, variable = ["--" + name.replace("_", "-")], f"EGRESSGUARD_{name.upper()}"
    if not setting.read:
        return click.Option(spelled, envvar=variable, help=setting.meaning, is_flag=True)
    default = ([setting.default] if setting.repeatable else setting.default) if setting.default else None
    return click.Option(
        spelled,
        envvar=variable,
        help=setting.meaning,
        type=Read(setting.metavar, str),
        multiple=setting.repeatable,
        default=default,
        show_default=True,
    )


def _announce(started: Started) -> None:
    show_banner(started)
    notify_ready()


@click.command(
    params=[_flag(*each) for each in (*_ONLY_FOR_SERVE.items(), *declared()) if each[0] != "policy"],
    epilog="Every flag is also a variable: --log-budget is EGRESSGUARD_LOG_BUDGET.",
)
@policy_option
def command(
    policy_path: Path | None,
    listen: tuple[str, ...],
    socket_mode: str,
    workers: str,
    quiet: bool,
    **given: Any,
) -> None:
    """Run the guard."""
    try:
        settings = read_settings(given | {"policy": policy_path})
        chosen = click.get_current_context().get_parameter_source("listen") is not ParameterSource.DEFAULT
        specs = [read_listen(each, chosen=chosen) for each in listen]
        mode, worker_count = _read_mode(socket_mode), read_workers(workers)
        serve(Launch(settings, specs, mode, quiet, worker_count, make_page, on_ready=_announce))
    except PolicyError as error:
        fail(error)
    except BadValue as error:
        fail(str(error))
    except StartError as error:
        fail(str(error), FAILED_CHECK)
