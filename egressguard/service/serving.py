"""`egressguard serve`: wiring the guard to its listeners, and running it until a signal."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import uvloop

from egressguard import __version__
from egressguard.config import trust
from egressguard.config.settings import Endpoint, Settings
from egressguard.policy.hosts import authority
from egressguard.proxy.listener import Listener, ListenSpec
from egressguard.review.warnings import warnings_for
from egressguard.server.guard import Guard, describe
from egressguard.server.notices import notices
from egressguard.service.terminal import Terminal

if TYPE_CHECKING:
    from egressguard.review.routes import PageRoutes

logger = logging.getLogger(__name__)


type Ready = Callable[[Guard, Sequence[Listener]], None]


def serve(
    settings: Settings, specs: Sequence[ListenSpec], socket_mode: int, quiet: bool, ready: Ready | None = None
) -> None:
    """Raises PolicyError or StartError before anything is served. `ready` is called once it serves."""
    terminal = Terminal()
    logging.basicConfig(format="%(message)s", handlers=[terminal])
    logging.getLogger("egressguard").setLevel(logging.WARNING if quiet else logging.INFO)
    with ExitStack() as cleanup:
        cleanup.callback(terminal.finish)
        live = terminal if sys.stderr.isatty() and not quiet else None
        uvloop.run(_run(settings, specs, socket_mode, live, cleanup, ready))


async def _run(
    settings: Settings,
    specs: Sequence[ListenSpec],
    socket_mode: int,
    live: Terminal | None,
    cleanup: ExitStack,
    ready: Ready | None,
) -> None:
    guard = Guard(settings, warnings_for)
    listeners = [cleanup.enter_context(closing(Listener(spec, socket_mode))) for spec in specs]
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    if live:
        guard.gate.recorder.watchers.append(live.show_refusal)
    page = None
    if guard.admin_endpoint:
        from egressguard.review.routes import PageRoutes

        page = PageRoutes(guard)
    if guard.asking and guard.admin_endpoint and page:
        guard.asking.page_url = url_of(guard.admin_endpoint) + page.path
    guard.start(listener.endpoint for listener in listeners if listener.endpoint)
    for listener in listeners:
        listener.start(guard.context)
    logger.info("%s", "\n".join(_banner(guard, listeners, page)))
    for notice in notices(guard, [listener.name for listener in listeners]):
        logger.warning("%s", notice)
    if ready:
        ready(guard, listeners)

    await signals.get()
    for listener in listeners:
        listener.close()
    await _drain(guard, signals)
    if page:
        page.close()
    guard.stop()


async def _drain(guard: Guard, signals: asyncio.Queue[None]) -> None:
    guard.draining = True
    loop, seconds = asyncio.get_running_loop(), guard.settings.limits.drain_timeout
    deadline = loop.time() + seconds
    if guard.gate.transfers:
        logger.info(
            "waiting up to %g s for %d open; signal again to stop now", seconds, len(guard.gate.transfers)
        )
    while guard.gate.connections.taken and signals.empty() and loop.time() < deadline:
        await asyncio.sleep(0.02)


def url_of(endpoint: Endpoint) -> str:
    address, port = endpoint
    return f"http://{'127.0.0.1' if address.is_unspecified else authority(address)}:{port}"


def _banner(guard: Guard, listeners: Sequence[Listener], page: "PageRoutes | None") -> Iterator[str]:
    settings, policy = guard.settings, guard.gate.policy
    yield f"egressguard {__version__}"
    for listener in listeners:
        yield f"  listening  {listener.place}" + (
            f" as {listener.name}" if listener.name != listener.place else ""
        )
    source = "none yet" if guard.policy_file.absent else guard.policy_file.path
    yield f"  policy     {source} ({describe(policy)})"
    yield f"  log        {settings.log or 'standard output'}"
    if guard.admin_endpoint and page:
        yield f"  metrics    {url_of(guard.admin_endpoint)}/metrics"
        yield f"  review     {url_of(guard.admin_endpoint)}{page.path}"
    if settings.ask:
        yield f"  asking     `egressguard asks` lists requests, held up to {settings.limits.ask_timeout:g} s"
    if settings.upstream_proxy:
        yield f"  upstream   {settings.upstream_proxy}"
    if policy.decrypts:
        yield f"  CA bundle  {trust.public_folder(settings.state) / trust.BUNDLE_FILE}"
    endpoint = next((listener.endpoint for listener in listeners if listener.endpoint), None)
    if endpoint:
        names = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
        yield "In the sandbox (`egressguard env` prints the full set):"
        yield "  export " + " ".join(f"{name}={url_of(endpoint)}" for name in names)
    else:
        yield "In the sandbox, run `egressguard relay` and export what `egressguard env` prints."
