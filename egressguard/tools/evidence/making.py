"""Making an archive. The log is read once, so what is checked, reported and packed is the same."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from egressguard import __version__
from egressguard.log.keys import PUBLIC_FILE, name_of, public_pem
from egressguard.log.parsing import Parser, stamp
from egressguard.log.reader import STANDARD_INPUT, LogReader
from egressguard.log.sources import PACKED
from egressguard.log.texts import read_text
from egressguard.log.verification import Place, Verifier
from egressguard.tools.evidence.archive import FORMAT_VERSION, MANIFEST, Manifest, member, signed_zip
from egressguard.tools.evidence.collecting import Collector, Event, read_line
from egressguard.tools.evidence.in_force import Term
from egressguard.tools.evidence.integrity import judge
from egressguard.tools.evidence.report import render_report
from egressguard.tools.review.display import counted, moment, safe

# A guard that runs has signed any record that is older than this.
_SEALED_WITHIN = timedelta(minutes=1)


class _Reading:
    """Checks the log before `since` too. Otherwise the period's first records could be removed unseen."""

    def __init__(self, keys: Sequence[str], since: datetime | None) -> None:
        self.verifier = Verifier(keys)
        self.collector = Collector()
        self.now = datetime.now(UTC)
        self._since = since
        self._parser = Parser()
        self._log_begins: datetime | None = None
        self._has_deleted_files = False
        self._recent: set[Place] = set()
        # Where each writer stood when the period began. It is None until then.
        self._before: dict[str, int] | None = None

    def lines_of_period(self, reader: LogReader) -> Iterator[tuple[str, bytes]]:
        for file, number, line in reader.lines():
            records = read_line(self._parser, line)
            for record in records:
                self._log_begins = self._log_begins or record.time
                self._has_deleted_files |= isinstance(record, Event) and record.action == "deleted"
                if record.time > self.now - _SEALED_WITHIN:
                    self._recent.add((file, number))
            if self._before is None and (
                not self._since or any(each.time >= self._since for each in records)
            ):
                self._before = {name: writer.seq for name, writer in self.verifier.writers.items()}
            self.verifier.add((file, number), line)
            for record in records:
                (self.collector.add_lasting if self._before is None else self.collector.add)(record)
            if line and self._before is not None:
                yield file, line
        self.verifier.finish(reader.damaged)
        if not self.verifier.chained and self.verifier.before_chains:
            # Otherwise stripping every signature would hide any change.
            self.verifier.fail((reader.path.name, 0), "no record is signed")
        self.collector.finish()

    def gaps(self) -> Iterator[str]:
        verifier, begins, before = self.verifier, self._log_begins, self._before
        if begins and self._has_deleted_files and not (self._since and self._since >= begins):
            yield f"Records before {moment(stamp(begins))} UTC were deleted, to keep to --log-budget."
        if verifier.before_chains:
            yield f"The log has {counted(verifier.before_chains, 'record')} that no guard signed."
        elif not verifier.chained:
            yield "The log has no record."
        if lost := self.collector.lost:
            yield f"The guard could not write {counted(lost, 'record')}, and refused new requests meanwhile."
        if verifier.other_lines:
            yield f"The log has {counted(verifier.other_lines, 'line')} cut short or holding no record."
        # The oldest counts, or one fresh line would make a rewritten log pass for a running guard's.
        abandoned = sum(
            writer.unsealed
            for name, writer in verifier.writers.items()
            if before is not None and writer.seq != before.get(name)
            if writer.first_unsealed not in self._recent
        )
        if abandoned:
            yield f"A guard never signed {counted(abandoned, 'record')}: it was killed, or its log was cut."


def make_archive(
    file: IO[bytes],
    reader: LogReader,
    texts: Sequence[Path],
    key: Ed25519PrivateKey,
    other_keys: Sequence[str],
    since: datetime | None,
) -> Manifest:
    """Raises OSError.

    `texts` are the folders that may hold the policies' texts, and `other_keys` are those of other guards.
    """
    own_key = name_of(key.public_key())
    reading = _Reading([own_key, *other_keys], since)
    with signed_zip(file, key) as archive:
        _pack_log(archive, reading.lines_of_period(reader))
        deciding = reading.collector.deciding_policies
        terms = reading.collector.in_force.terms(since, deciding)
        kept, missing = _pack_texts(archive, terms, deciding, texts)
        manifest = Manifest(
            v=FORMAT_VERSION,
            version=__version__,
            created=stamp(reading.now),
            since=stamp(since) if since else None,
            keys=[own_key, *other_keys],
            sandboxes=len(reading.collector.sandboxes),
            log=judge(reading.verifier, [*reading.gaps(), *missing]),
        )
        archive.writestr(member("report.html"), render_report(manifest, reading.collector, terms, kept))
        archive.writestr(member(PUBLIC_FILE), public_pem(own_key))
        archive.writestr(member(MANIFEST), msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def _pack_log(archive: ZipFile, lines: Iterable[tuple[str, bytes]]) -> None:
    for file, own_lines in groupby(lines, key=lambda each: each[0]):
        name = Path("decisions.jsonl" if file == str(STANDARD_INPUT) else file)
        unpacked = name.stem if name.suffix in PACKED else name
        with archive.open(member(f"log/{safe(unpacked)}"), "w", force_zip64=True) as packed:
            for _, line in own_lines:
                packed.write(line + b"\n")


def _pack_texts(
    archive: ZipFile, terms: Sequence[Term], deciding: set[str], folders: Sequence[Path]
) -> tuple[dict[str, str], list[str]]:
    """Returns the packed texts' names by their digests, and a sentence for each text that is missing."""
    kept: dict[str, str] = {}
    missing: dict[str, None] = {}
    loads = [term.load for term in terms]
    for load in loads:
        wanted = [(load.file_sha256 or "", "yaml", "text")]
        wanted += [(load.clients_sha256, "json", "list of clients")] if load.clients_sha256 else []
        for digest, suffix, what in wanted:
            if digest in kept:
                continue
            found = (text for folder in folders if (text := read_text(folder, digest)) is not None)
            if (text := next(found, None)) is None:
                missing[f"The {what} of the policy {str(load.policy)[:12]} is missing or was changed."] = None
            else:
                kept[digest] = f"policies/{digest}.{suffix}"
                archive.writestr(member(kept[digest]), text)
    for policy in sorted(deciding - {load.policy for load in loads}):
        missing[f"The log has no record of loading the policy {policy[:12]}."] = None
    return kept, list(missing)
