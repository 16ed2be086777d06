"""Values from the log as people read them. Whatever a client chose stays text."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from egressguard.core.policy.text import printable

NO_HOST = "(no valid host)"


def safe(text: object) -> str:
    """Escapes all but printable ASCII.

    That also rules out look-alike letters, blank letters and right-to-left scripts.
    """
    return printable(str(text)).encode("ascii", "backslashreplace").decode()


def shortened(text: str, limit: int) -> str:
    """Shortens a text in the middle, because the end of a host name says who owns it."""
    return text if len(text) <= limit else f"{text[: limit // 3]}...{text[limit // 3 + 3 - limit :]}"


def target(host: str | None, port: int | None = None) -> str:
    if host is None:
        return NO_HOST
    if port is None:
        return safe(host)
    return safe(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def moment(time: str) -> str:
    return safe(time[:19].replace("T", " "))


def listed(values: Iterable[object], limit: int = 3) -> str:
    known = [safe(value) for value in values if value is not None]
    more = f" +{len(known) - limit}" if len(known) > limit else ""
    return (",".join(known[:limit]) + more) or "-"


def columns(rows: Sequence[Sequence[str]], numeric: int = 1) -> Iterator[str]:
    """The rows as aligned lines. The first `numeric` columns are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(width) if position < numeric else cell.ljust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield ("  " + "  ".join(cells)).rstrip()


def csv_line(values: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: object) -> str:
    text = (
        "" if value is None else safe(" ".join(map(str, value)) if isinstance(value, list | tuple) else value)
    )
    # Where the list separator is a semicolon, a spreadsheet would start a new cell after one.
    text = text.replace(";", "\\x3b")
    return f"'{text}" if text.lstrip(' "').startswith(("=", "+", "-", "@")) else text
