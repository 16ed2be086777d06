"""`egressguard serve`: its flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from egressguard.cli.options import FAILED_CHECK, Read, fail, path_type, policy_option
from egressguard.config import settings
from egressguard.config.limits import read_limits
from egressguard.config.places import default_state
from egressguard.policy.file.schema import Flags
from egressguard.policy.problems import BadValue, PolicyError
from egressguard.proxy.listener import DEFAULT_LISTEN, ListenSpec, read_listen


def _option[F: Callable[..., Any]](
    flag: str, kind: Read | None, meaning: str, **more: Any
) -> Callable[[F], F]:
    """Every flag is also a variable: --log-budget is EGRESSGUARD_LOG_BUDGET."""
    variable = "EGRESSGUARD_" + flag.removeprefix("--").replace("-", "_").upper()
    typed: dict[str, Any] = {"type": kind} if kind else {"is_flag": True}
    return click.option(
        flag, envvar=variable, help=meaning, show_default=bool(more.get("default")), **typed, **more
    )


def _read_mode(text: str) -> int:
    if not text or len(text) > 4 or text.strip("01234567"):
        raise BadValue("this is not an octal file mode", "Write it like 660")
    return int(text, 8)


@click.command(epilog="Every flag is also a variable: --log-budget is EGRESSGUARD_LOG_BUDGET.")
@policy_option
@_option("--allow", Read("HOST", str), "Allow a host beside the policy's. Repeatable.", multiple=True)
@_option("--report", None, "Let unlisted public hosts through, and log them as would_deny.")
@_option(
    "--listen",
    Read("ADDRESS", read_listen),
    "[NAME=]HOST:PORT or [NAME=]unix:PATH. Repeatable.",
    multiple=True,
    default=[DEFAULT_LISTEN],
)
@_option("--socket-mode", Read("MODE", _read_mode), "Permissions of Unix sockets.", default="660")
@_option(
    "--admin",
    Read("ADDRESS", settings.read_admin),
    "HOST:PORT for /metrics, /healthz and the review page, or off.",
    default=settings.DEFAULT_ADMIN,
)
@_option(
    "--log", Read("FILE", str), "The decision log, or - for standard output.  [default: in your state folder]"
)
@_option(
    "--log-budget",
    Read("SIZE", settings.read_log_budget),
    "Disk space for the log and its rotated files, or none.",
    default=settings.DEFAULT_LOG_BUDGET,
)
@_option(
    "--log-rotate",
    Read("SIZE", settings.read_log_rotate),
    "The size at which the log is rotated.",
    default=settings.DEFAULT_LOG_ROTATE,
)
@_option(
    "--dns", Read("IP[:PORT]", settings.read_dns_server), "A DNS server to use. Repeatable.", multiple=True
)
@_option("--state", path_type("DIR"), "Where the CA is kept. Only DIR/public may be shown to a sandbox.")
@_option("--always-bundle", None, "Write the trust bundles in DIR/public even while nothing is decrypted.")
@_option("--upstream-ca", path_type(), "More roots for verifying decrypted origins.")
@_option("--upstream-proxy", Read("URL", settings.read_parent), "Send everything through this HTTP proxy.")
@_option("--upstream-resolves", None, "Pass names to the upstream proxy. Their addresses go unchecked.")
@_option("--limit", Read("NAME=VALUE", str), "Change a limit. Repeatable.", multiple=True)
@_option("--no-why", None, "Do not answer http://egressguard.internal/why.")
@_option("--quiet", None, "Print only warnings and errors.")
def command(
    policy_path: Path | None,
    allow: tuple[str, ...],
    report: bool,
    listen: tuple[ListenSpec, ...],
    socket_mode: int,
    log: str | None,
    state: Path | None,
    limit: tuple[str, ...],
    no_why: bool,
    quiet: bool,
    **passed_on: Any,
) -> None:
    """Run the guard."""
    # mitmproxy takes half a second to import, which --help need not wait for.
    from egressguard.cli.serving import serve

    try:
        chosen = settings.Settings(
            policy=policy_path,
            flags=Flags(allow, report),
            log=settings.read_log_path(log or ""),
            state=state or default_state(),
            limits=read_limits(limit),
            why=not no_why,
            **passed_on,
        )
        serve(chosen, listen, socket_mode, quiet)
    except PolicyError as error:
        fail(error)
    except BadValue as error:
        fail(str(error))
    except settings.StartError as error:
        fail(str(error), FAILED_CHECK)
