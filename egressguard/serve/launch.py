"""How `serve` was asked to run, and what it says when it does."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from egressguard import __version__
from egressguard.config import trust
from egressguard.config.settings import Settings
from egressguard.core.policy.hosts import Endpoint, authority
from egressguard.log.kept import KeptRefusals
from egressguard.serve.control import Control, describe
from egressguard.serve.listener import Listener, ListenSpec
from egressguard.serve.notices import notices

logger = logging.getLogger(__name__)


class ReviewPage(Protocol):
    """The review page on the admin address. It lives in tools/, which code that enforces may not import."""

    token: str
    kept: KeptRefusals

    @property
    def path(self) -> str: ...

    def close(self) -> None: ...


# Adds the page to a guard. After a restart it is given the token that the page had before.
type PageFactory = Callable[[Control, str | None], ReviewPage]


@dataclass(frozen=True, slots=True)
class Launch:
    settings: Settings
    specs: Sequence[ListenSpec]
    socket_mode: int
    quiet: bool
    # 0: no supervisor.
    workers: int
    make_page: PageFactory
    # Whether the process's own command line would start the same guard again.
    restarts: bool = True
    # Called once it serves.
    ready: Callable[[Control, Sequence[Listener]], None] | None = None


def open_page(launch: Launch, guard: Control, token: str | None = None) -> ReviewPage | None:
    if not guard.admin_endpoint:
        return None
    page = launch.make_page(guard, token)
    if guard.asking:
        guard.asking.page_url = url_of(guard.admin_endpoint) + page.path
    return page


def announce(launch: Launch, guard: Control, listeners: Sequence[Listener], page: ReviewPage | None) -> None:
    logger.info("%s", "\n".join(_banner(guard, listeners, page, launch.workers)))
    for notice in notices(guard, [listener.name for listener in listeners]):
        logger.warning("%s", notice)
    if launch.ready:
        launch.ready(guard, listeners)


def say_waiting(seconds: float, transfers: int) -> None:
    if transfers:
        logger.info("waiting up to %g s for %d open; signal again to stop now", seconds, transfers)


def url_of(endpoint: Endpoint) -> str:
    address, port = endpoint
    return f"http://{'127.0.0.1' if address.is_unspecified else authority(address)}:{port}"


def _banner(
    guard: Control, listeners: Sequence[Listener], page: ReviewPage | None, workers: int
) -> Iterator[str]:
    settings, policy = guard.settings, guard.policy
    yield f"egressguard {__version__}"
    for listener in listeners:
        yield f"  listening  {listener.place}" + (
            f" as {listener.name}" if listener.name != listener.place else ""
        )
    if workers > 1:
        yield f"  workers    {workers}"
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
