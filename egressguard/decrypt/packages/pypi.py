"""Python's simple index, in JSON or HTML. Each file has a date of its own, but usually only in JSON.

A release that may not be fetched is marked as yanked. pip and uv then pick another, unless this one is
pinned. In that case they ask for the download, and show the refusal. A file that was added to a release that
passes is taken out, since a client that has pinned the release might prefer that file. So is a file
whose URL does not name its release, since nothing could judge its download.
"""

import json
import re
from collections.abc import Iterator
from html import escape, unescape
from itertools import islice
from typing import Any
from urllib.parse import unquote

from egressguard.core.policy.ecosystems import PYTHON, Package
from egressguard.decrypt.checkpoints import with_checkpoints
from egressguard.decrypt.packages.indexes import Document, Index, Objection

# A file's keys, as the JSON form has them.
type File = dict[str, Any]

_TAG = re.compile(r"""(?:[^>"']++|"[^"]*+"|'[^']*+')*+""")
_ATTRIBUTE = re.compile(r"""([\w-]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s"']++)))?""")
_LONGEST_TAG = 16 * 1024
_ATTRIBUTES = ("requires-python", "yanked", "core-metadata", "dist-info-metadata", "upload-time")


class PythonIndex(Index):
    ecosystem = PYTHON
    accept = b"application/vnd.pypi.simple.v1+json, text/html;q=0.1"

    def __init__(self, name: str, document: Document, media_type: bytes, accepted: bytes) -> None:
        super().__init__(name, document, media_type, accepted)
        self._is_json = media_type.endswith(b"json")
        if not (self._is_json and b"+json" in accepted):
            self.media_type = b"text/html; charset=utf-8"
        # By the name in their URL.
        self._files: dict[str, Package] = {}

    def read(self) -> None:
        for file in self._listed():
            if release := PYTHON.read_file(name := _file_name(file)):
                self._note(release, file.get("upload-time"))
                self._files[name] = release
        # A release was made when its first file was.
        for release in with_checkpoints(self._files.values()):
            version, date = PYTHON.plain_version(release.version) or "", self._date_of(release)
            self.dates[version] = min(date, self.dates.get(version, date))

    def written(self, objection: Objection) -> Iterator[bytes]:
        refused: dict[str, str | None] = {}
        passing = set()
        for name, release in with_checkpoints(self._files.items()):
            if why := objection(release, self._date_of(release)):
                refused[name] = why
            else:
                passing.add(PYTHON.plain_version(release.version))
        changes = {
            name: None if PYTHON.plain_version(self._files[name].version) in passing else why
            for name, why in with_checkpoints(refused.items())
        }
        return self._as_html(changes) if self.media_type else self._as_json(changes)

    def _as_json(self, changes: dict[str, str | None]) -> Iterator[bytes]:
        stream = self._document.json()
        yield b"{"
        for number, key in enumerate(stream.each_key()):
            yield (b"," if number else b"") + json.dumps(key).encode() + b":"
            if key != "files":
                yield stream.value()[1]
                continue
            yield b"["
            comma = b""
            for file, text in stream.items():
                if isinstance(file, dict) and (shown := self._changed(file, changes)):
                    yield comma + (text if shown is file else json.dumps(shown).encode())
                    comma = b","
            yield b"]"
        yield b"}"

    def _as_html(self, changes: dict[str, str | None]) -> Iterator[bytes]:
        yield b"<!DOCTYPE html>\n<html><body>\n"
        if not self._is_json and (base := next(self._links(b"base"), None)):
            yield f'<base href="{escape(base["url"])}">\n'.encode(errors="replace")
        for file in self._listed():
            if shown := self._changed(file, changes):
                yield _link(shown).encode(errors="replace")
        yield b"</body></html>\n"

    def _changed(self, file: File, changes: dict[str, str | None]) -> File | None:
        """`changes` has the reason for yanking a file, or None for taking it out."""
        if (name := _file_name(file)) not in changes:
            return file if name in self._files else None
        return file | {"yanked": changes[name]} if changes[name] else None

    def _listed(self) -> Iterator[File]:
        if not self._is_json:
            yield from self._links(b"a")
            return
        stream = self._document.json()
        for key in stream.each_key():
            if key == "files":
                yield from (file for file, _ in stream.items() if isinstance(file, dict))
            else:
                stream.value()

    def _links(self, tag: bytes) -> Iterator[File]:
        after_openings = islice(self._document.split(rb"(?i)<%b\s" % tag), 1, None)
        return filter(None, map(_read_link, after_openings))


def _file_name(file: File) -> str:
    """From the URL, since that is what a download is judged by."""
    return unquote(str(file.get("url")).partition("#")[0].partition("?")[0].rpartition("/")[2])


def _read_link(after_opening: bytes) -> File | None:
    tag = _TAG.match(after_opening[:_LONGEST_TAG].decode(errors="replace"))
    found = _ATTRIBUTE.findall(tag[0]) if tag else []
    attributes = {name.lower(): unescape("".join(value)) for name, *value in found}
    if not attributes.get("href"):
        return None
    # Only this attribute means something without a value.
    if attributes.get("data-yanked") == "":
        attributes["data-yanked"] = "true"
    return {"url": attributes["href"]} | {key: attributes.get(f"data-{key}") for key in _ATTRIBUTES}


def _link(file: File) -> str:
    digest = _attribute(file.get("hashes"))
    url = f"{file.get('url')}#{digest}" if "=" in digest else str(file.get("url"))
    more = "".join(f' data-{key}="{escape(_attribute(file[key]))}"' for key in _ATTRIBUTES if file.get(key))
    return f'<a href="{escape(url)}"{more}>{escape(_file_name(file))}</a><br>\n'


def _attribute(value: object) -> str:
    """A value of the JSON form, as the HTML form writes it."""
    if isinstance(value, dict) and value:
        name = "sha256" if "sha256" in value else next(iter(value))
        return f"{name}={value[name]}"
    return value if isinstance(value, str) else "true"
