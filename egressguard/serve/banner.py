"""What `egressguard serve` prints once it serves."""

import logging
from collections.abc import Iterator

from egressguard import __version__
from egressguard.config import trust
from egressguard.config.places import command_line, default_state
from egressguard.config.variables import DEFAULT_PROXY
from egressguard.serve.control import describe
from egressguard.serve.launch import Started, url_of

logger = logging.getLogger(__name__)


def show_banner(started: Started) -> None:
    logger.info("%s", "\n".join(_lines(started)))


def _lines(started: Started) -> Iterator[str]:
    guard, listeners, workers = started.guard, started.listeners, started.workers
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
    if guard.admin_endpoint:
        yield f"  metrics    {url_of(guard.admin_endpoint)}/metrics"
        yield f"  review     {started.page_url}"
    if settings.ask:
        asks = command_line("asks", state=settings.state)
        yield f"  asking     `{asks}` lists requests, held up to {settings.limits.ask_timeout:g} s"
    if settings.upstream_proxy:
        yield f"  upstream   {settings.upstream_proxy}"
    if policy.decrypts:
        yield f"  CA bundle  {trust.public_folder(settings.state) / trust.BUNDLE_FILE}"
    endpoint = next((listener.endpoint for listener in listeners if listener.endpoint), None)
    if endpoint:
        flags = [] if url_of(endpoint) == DEFAULT_PROXY else ["--proxy", url_of(endpoint)]
        if policy.decrypts and settings.state != default_state():
            flags += ["--trust", str(trust.public_folder(settings.state))]
        names = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
        yield f"In the sandbox (`{command_line('env', *flags, policy=settings.policy)}` prints the full set):"
        yield "  export " + " ".join(f"{name}={url_of(endpoint)}" for name in names)
    else:
        yield "In the sandbox, run `egressguard relay` and export what `egressguard env` prints."
