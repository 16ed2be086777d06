"""The packages that were downloaded, for `log --packages`."""

from collections.abc import Iterable, Iterator

from egressguard.log.parsing import CloseRecord, DecisionRecord, LogRecord, ResponseRecord, stamp
from egressguard.tools.review.display import columns, counted, listed, moment, safe, target
from egressguard.tools.review.grouping import Group
from egressguard.tools.review.summary import Filter

DOWNLOAD_FIELDS = ("package", "version", "host", "count", "clients", "sandboxes", "first_seen", "last_seen")


class Downloads:
    """A download counts once the registry has answered it with the file, or with a redirect to the file."""

    def __init__(self, wanted: Filter) -> None:
        # Possible downloads that a flood left without a record of their own.
        self.unnamed = 0
        self._wanted = wanted
        # By the id of the tunnel or plain request, and the HTTP/2 stream.
        self._waiting: dict[tuple[str | None, int | None], DecisionRecord] = {}
        self._found: dict[tuple[str, str, str], Group] = {}

    def add(self, records: Iterable[LogRecord]) -> None:
        for record in records:
            if isinstance(record, DecisionRecord):
                self._decision(record)
            elif isinstance(record, ResponseRecord | CloseRecord):
                stream = record.stream if isinstance(record, ResponseRecord) else None
                download = self._waiting.pop((record.id, stream), None)
                if download and record.status and record.status < 400:
                    self._count(download)

    def _decision(self, record: DecisionRecord) -> None:
        self._waiting.pop((record.id, record.stream), None)
        if record.decision not in ("allow", "would_deny") or not self._wanted.passes(record):
            return
        if record.first_time:
            # Requests that were counted together may have differed, so any of them may have been a download.
            self.unnamed += record.count if record.download or record.method == "GET" else 0
        elif record.download:
            self._waiting[record.id, record.stream] = record

    def _count(self, record: DecisionRecord) -> None:
        key, time = (
            (record.package or "", record.package_version or "", record.host or ""),
            stamp(record.time),
        )
        empty: tuple[object, ...] = (*key, 0, [], [], time, time)
        row = self._found.setdefault(key, dict(zip(DOWNLOAD_FIELDS, empty, strict=True)))
        row["count"] += 1
        row["first_seen"], row["last_seen"] = min(time, row["first_seen"]), max(time, row["last_seen"])
        for field, name in (("clients", record.client), ("sandboxes", record.sandbox or record.run)):
            if name and name not in row[field]:
                row[field].append(name)

    def rows(self) -> list[Group]:
        return [self._found[key] for key in sorted(self._found)]

    def lines(self) -> Iterator[str]:
        if not self._found:
            yield "No download matches." if self._wanted else "The log holds no download under `packages`."
            return
        head = ("COUNT", "PACKAGE", "VERSION", "HOST", "CLIENT", "LAST SEEN (UTC)")
        yield from columns([head, *map(_cells, self.rows())])
        yield f"{counted(len({key[:2] for key in self._found}), 'release')} downloaded."


def _cells(row: Group) -> tuple[str, ...]:
    names = safe(row["package"] or "(held a secret)"), safe(row["version"]), target(row["host"])
    return f"{row['count']:,}", *names, listed(row["clients"], 2), moment(row["last_seen"])[:16]
