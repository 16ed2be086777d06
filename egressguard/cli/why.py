"""`egressguard why`: the reasons that most clients do not print."""

import click

from egressguard.cli.options import FAILED_CHECK, fail, json_option
from egressguard.core.policy.text import printable
from egressguard.guest.relay.proxy import Proxy
from egressguard.guest.why import NoAnswer, recent_refusals


@click.command()
@json_option
def command(as_json: bool) -> None:
    """From inside a sandbox: list what the guard at HTTPS_PROXY has lately refused it, oldest first."""
    try:
        proxy = Proxy()
    except ValueError as error:
        fail(f"{error}. Run this inside a sandbox; outside, use `egressguard log`.")
    try:
        answer = recent_refusals(proxy, as_json)
    except NoAnswer as error:
        fail(str(error), FAILED_CHECK)
    for line in answer.splitlines():
        click.echo(printable(line))
