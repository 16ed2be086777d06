"""How a guard was asked to run, and the steps of its start that are the same with and without workers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from egressguard.config.settings import Settings
from egressguard.core.policy.hosts import Endpoint, authority
from egressguard.serve.control import Control
from egressguard.serve.listener import Listener, ListenSpec
from egressguard.serve.notices import notices
from egressguard.serve.page import PageFactory, ReviewPage

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Started:
    """A guard that has begun to serve."""

    guard: Control
    listeners: Sequence[Listener]
    page_url: str | None
    workers: int


@dataclass(frozen=True, slots=True)
class Launch:
    settings: Settings
    specs: Sequence[ListenSpec]
    socket_mode: int
    quiet: bool
    # With 0, one process does everything and there is no supervisor.
    workers: int
    make_page: PageFactory
    on_ready: Callable[[Started], None]
    # Whether the process's own command line would start the same guard again, as a restart needs.
    restarts: bool = True


def open_page(launch: Launch, guard: Control, token: str | None = None) -> ReviewPage | None:
    if not guard.admin_endpoint:
        return None
    page = launch.make_page(guard, token)
    if guard.asking:
        guard.asking.page_url = url_of(guard.admin_endpoint) + page.path
    return page


def announce(launch: Launch, guard: Control, listeners: Sequence[Listener], page: ReviewPage | None) -> None:
    page_url = url_of(guard.admin_endpoint) + page.path if guard.admin_endpoint and page else None
    launch.on_ready(Started(guard, listeners, page_url, launch.workers))
    for notice in notices(guard, [listener.name for listener in listeners]):
        logger.warning("%s", notice)


def say_waiting(seconds: float, transfers: int) -> None:
    if transfers:
        logger.info("waiting up to %g s for %d open; signal again to stop now", seconds, transfers)


def url_of(endpoint: Endpoint) -> str:
    address, port = endpoint
    return f"http://{'127.0.0.1' if address.is_unspecified else authority(address)}:{port}"
