"""`egressguard verify`. It also runs without click, so it reads its own arguments."""

import sys

import click

from egressguard.guest.verify.main import main
from egressguard.tools.export import export


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    sys.exit(main(export, arguments, "egressguard verify"))
