"""`egressguard reject`: refuse a held request."""

from pathlib import Path

import click

from egressguard.cli.answering import Target, answer, client_option, run_option, state_option, target_argument


@click.command()
@target_argument
@client_option
@run_option
@state_option
def command(target: Target | str, client: str | None, run: str | None, state: Path) -> None:
    """Refuse a held request. After a question about a host, its sandbox does not ask again for ten minutes.

    With no question open, this takes an approval back, and closes its connections.
    """
    answer(state, target, {"do": "reject", "client": client, "run": run})
