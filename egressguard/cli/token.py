"""`egressguard token`: make a key pair, or a sandbox's token."""

import os
from datetime import timedelta
from pathlib import Path

import click

from egressguard.cli.options import Read, fail, path_type
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.policy_file.units import read_duration
from egressguard.tokens.keys import new_key_pair
from egressguard.tokens.signing import token

_LONGEST_SOCKS_PASSWORD = 255


def _read_lifetime(text: str) -> timedelta:
    try:
        return timedelta(seconds=read_duration(text))
    except OverflowError:
        raise BadValue(f"{quoted(text)} is too long", "Write it like 10m, 1h or 7d") from None


@click.command()
@click.option("--new-key", type=path_type(), help="Write a private key to FILE, its public key to FILE.pub.")
@click.option("--key", type=path_type(), help="The private key that signs the token.")
@click.option("--client", metavar="NAME", help="The policy's client whose `signed_by` is the public key.")
@click.option("--sandbox", metavar="NAME", help="The sandbox's name in the log, and for its limits.")
@click.option("--for", "lifetime", type=Read("DURATION", _read_lifetime), help="Its lifetime.  [default: 1h]")
@click.option("--allow", metavar="HOST", multiple=True, help="A host within `may_grant`. Repeatable.")
def command(
    new_key: Path | None,
    key: Path | None,
    client: str | None,
    sandbox: str | None,
    lifetime: timedelta | None,
    allow: tuple[str, ...],
) -> None:
    """Print a signed token, which a sandbox uses as its proxy password. No guard is contacted."""
    if new_key:
        if key or client or sandbox or allow or lifetime is not None:
            raise click.UsageError("--new-key takes no other flag.")
        _write_pair(new_key)
        return
    if key is None or client is None or sandbox is None:
        raise click.UsageError("Give --key, --client and --sandbox, or --new-key.")
    lifetime = timedelta(hours=1) if lifetime is None else lifetime
    try:
        made = token(key, client=client, sandbox=sandbox, lifetime=lifetime, allow=allow)
    except BadValue as error:
        fail(str(error))
    if len(made) > _LONGEST_SOCKS_PASSWORD:
        click.echo(f"egressguard: note: at {len(made)} bytes, this token is too long for SOCKS5.", err=True)
    click.echo(made)


def _write_pair(private: Path) -> None:
    """Writes a key pair.

    It never overwrites a file, because the tokens of a lost key could not be renewed.
    """
    public = Path(f"{private}.pub")
    written: list[Path] = []
    for path, mode, data in zip((private, public), (0o600, 0o644), new_key_pair(), strict=True):
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                written.append(path)
                file.write(data)
        except OSError as error:
            for each in written:
                each.unlink()
            fail(f"cannot write {quoted(str(path), 200)}: {error.strerror}. Choose another name.")
    click.echo(
        f"Wrote {private}: it signs tokens, so keep it from every sandbox. The guard does not need it."
    )
    click.echo(f"Wrote {public}: name it in the policy, as a client's `signed_by`.")
