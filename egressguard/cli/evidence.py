"""`egressguard evidence`: write a signed archive for an auditor, or check one."""

import os
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from zipfile import ZipFile

import click
import msgspec

from egressguard.cli.log_verify import read_key
from egressguard.cli.options import FAILED_CHECK, fail, json_option, path_type, state_option
from egressguard.cli.reading import log_option, open_log, since_option
from egressguard.config.places import default_state
from egressguard.log.keys import KEY_FILE, read_signing_key
from egressguard.log.texts import folder_for
from egressguard.tools.evidence.archive import FORMAT_VERSION, MANIFEST, Manifest, is_signed_by, signature_of
from egressguard.tools.evidence.integrity import VERDICTS
from egressguard.tools.evidence.making import make_archive
from egressguard.tools.review.display import moment, safe


@click.command()
@click.option("--out", type=path_type(), help="Write the archive, a ZIP file, here.")
@since_option
@log_option
@state_option
@click.option("--verify", "archive", type=path_type(), help="Exit 1 if anything in this archive was changed.")
@click.option(
    "--key",
    "keys",
    metavar="FILE",
    multiple=True,
    help="With --verify: the guard's log.key.pub. With --out: that of another guard in the log. Repeatable.",
)
@json_option
def command(
    out: Path | None,
    since: datetime | None,
    log_path: Path | None,
    state: Path | None,
    archive: Path | None,
    keys: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write one signed archive with the log, the policies and a report of each sandbox, or check one.

    Both exit with 1 if the log in the archive fails its own check.
    """
    if out and not archive:
        manifest = _write(out, log_path, state or default_state(), list(map(read_key, keys)), since)
        heading = f"Wrote {out}. Unpack it and open report.html."
    elif archive and not (out or since):
        if not keys:
            raise click.UsageError("--verify needs --key. The key inside an archive could be a forger's.")
        manifest = _check(archive, list(map(read_key, keys)))
        heading = f"The archive is as it was signed at {moment(manifest.created)} UTC."
    else:
        raise click.UsageError("Give either --out, with or without --since, or --verify.")
    log = manifest.log
    lines = [
        heading,
        *([f"It leaves out the records before {moment(manifest.since)} UTC."] if manifest.since else []),
        f"{log.status.upper()}: {VERDICTS[log.status]}",
        *(f"  {each}" for each in log.findings),
    ]
    click.echo(msgspec.json.encode(manifest) if as_json else "\n".join(map(safe, lines)))
    sys.exit(FAILED_CHECK if log.status == "broken" else 0)


def _write(out: Path, log: Path | None, state: Path, keys: list[str], since: datetime | None) -> Manifest:
    try:
        key = read_signing_key(state)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        fail(
            safe(f"cannot sign with {state / KEY_FILE}: {cause}. Name the guard's state folder with --state.")
        )
    reader = open_log(log)
    # The file may be the saved output of a guard with `--log -`, which kept its texts in the state folder.
    texts = [folder_for(reader.path, state), folder_for(None, state)]
    try:
        if not _may_replace(out):
            fail(safe(f"{out} exists and is not an earlier archive. Give --out another file."))
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as folder:
            fresh = Path(folder) / out.name
            with open(fresh, "x+b", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
                manifest = make_archive(file, reader, texts, key, keys, since)
            fresh.replace(out)
    except OSError as error:
        fail(safe(f"cannot write {out}: {error.strerror}."))
    return manifest


def _may_replace(out: Path) -> bool:
    """It is easy to type --out for --log, and that must not overwrite the log."""
    if not out.is_file():
        return not out.exists()
    with out.open("rb") as file:
        return bool(signature_of(file))


def _check(archive: Path, keys: list[str]) -> Manifest:
    try:
        with archive.open("rb") as file:
            if not is_signed_by(file, keys):
                fail(safe(f"FAILED: {archive} was changed, or this key did not sign it."), FAILED_CHECK)
            fields = msgspec.json.decode(ZipFile(file).read(MANIFEST))
    except OSError as error:
        fail(safe(f"cannot read {archive}: {error.strerror or 'it is not a regular file'}."))
    if fields["v"] != FORMAT_VERSION:
        fail("the signature is good, but a later release made this archive. Upgrade egressguard to read it.")
    return msgspec.convert(fields, Manifest)
