"""`egressguard relay`. It also runs without click, so it reads its own arguments."""

import sys

import click

from egressguard.guest.relay.main import main
from egressguard.tools.export import export


class _Unparsed(click.Command):
    """click's parser would drop the `--` before a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command(cls=_Unparsed, add_help_option=False)
def command(arguments: list[str]) -> None:
    sys.exit(main(export, arguments, "egressguard relay"))
