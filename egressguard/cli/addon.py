"""`egressguard addon`: where the mitmproxy script is."""

from pathlib import Path

import click


@click.command(epilog='For example: mitmweb -s "$(egressguard addon)" --set egressguard_policy=policy.yaml')
def command() -> None:
    """Print the path of the script that makes mitmproxy the guard."""
    click.echo(Path(__file__).parent.parent / "mitm" / "script.py")
