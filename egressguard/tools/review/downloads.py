"""The packages that were downloaded, for `log --packages` and `learn`."""

from collections.abc import Iterable, Iterator

from egressguard.core.policy.model import Policy
from egressguard.core.policy.packages import PackageRule, package_rules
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
                    self._answered(download, record.status)

    def _decision(self, record: DecisionRecord) -> None:
        self._waiting.pop((record.id, record.stream), None)
        if record.decision not in ("allow", "would_deny") or not self._wanted.passes(record):
            return
        if record.first_time:
            # Requests that were counted together may have differed, so any of them may have been a download.
            self.unnamed += record.count if record.download or record.method == "GET" else 0
        elif record.download:
            self._waiting[record.id, record.stream] = record

    def _answered(self, record: DecisionRecord, status: int) -> None:
        key = (record.package or "", record.package_version or "", record.host or "")
        time = stamp(record.time)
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


class MissingFilesHosts(Downloads):
    """The registries that judge releases, list no `files`, and were read but never gave a file themselves."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(Filter())
        rules = [(rule.label, each) for rule in policy.rules for each in package_rules(rule.protocols)]
        with_files = {(label, each.registry) for label, each in rules if each.files or each.index_at}
        self._judging = {
            (label, each)
            for label, each in rules
            if (each.min_age or each.as_of or each.deny) and (label, each.registry) not in with_files
        }
        self._read: set[tuple[str, PackageRule]] = set()
        self._delivered: set[tuple[str, PackageRule]] = set()

    def hosts(self) -> list[str]:
        return sorted({label for label, _ in self._read - self._delivered})

    def _decision(self, record: DecisionRecord) -> None:
        super()._decision(record)
        if record.package:
            self._read |= self._registries_of(record)

    def _answered(self, record: DecisionRecord, status: int) -> None:
        if status < 300:
            self._delivered |= self._registries_of(record)

    def _registries_of(self, record: DecisionRecord) -> set[tuple[str, PackageRule]]:
        path = record.path or ""
        return {(label, each) for label, each in self._judging if label == record.rule and each.owns(path)}


def _cells(row: Group) -> tuple[str, ...]:
    names = safe(row["package"] or "(held a secret)"), safe(row["version"]), target(row["host"])
    return f"{row['count']:,}", *names, listed(row["clients"], 2), moment(row["last_seen"])[:16]
