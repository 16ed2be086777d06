"""What a path means at each kind of package registry, and how its names and versions compare.

Each `read` takes a decoded path. `index` is the path under which the registry keeps its index, with no final
slash. A download is known by its form alone, since a registry may keep its files anywhere.
"""

import re
from abc import ABC, abstractmethod
from functools import lru_cache
from string import digits
from typing import NamedTuple

# The possessive ++ keeps the match from backtracking over digits, which would take quadratic time.
_SEMVER = r"[0-9]++\.[0-9]++\.[0-9]++[A-Za-z0-9.+-]*"
_LONGEST_VERSION = 255


class Package(NamedTuple):
    """What a request asks for. With no version it is the package's index, and with no name the registry's."""

    # As the request spells them, except that a Python name is in its plain form.
    name: str = ""
    version: str = ""
    # Python's index dates each file of a release. The others date the version.
    file: str = ""
    # True for the release's own file, and false for a page that describes the package or the release.
    is_download: bool = False

    @property
    def is_file(self) -> bool:
        """Whether it is known by the end of its path alone, like a download or a wheel's metadata."""
        return self.is_download or bool(self.file)

    def __str__(self) -> str:
        return f"{self.name}=={self.version}" if self.version else self.name


class Ecosystem(ABC):
    kind: str
    usual_index = ""

    @abstractmethod
    def read(self, path: str, index: str) -> Package | None:
        """None if the path is neither part of the index nor a download."""

    @abstractmethod
    def index_path(self, name: str, index: str) -> str: ...

    @abstractmethod
    def download_path(self, name: str, version: str, index: str) -> str:
        """Where the download would usually be, for `check`."""

    def plain_name(self, name: str) -> str:
        """Names that mean one package are equal in this form."""
        return name

    def plain_version(self, version: str) -> str | None:
        """The same for versions. None if it is not one. Semantic Versioning disregards what follows a +."""
        version = version.removeprefix("v")
        if len(version) > _LONGEST_VERSION or not re.fullmatch(_SEMVER, version):
            return None
        # npm also takes 01.0.0rc1 for 1.0.0-rc1, and some old tarballs are named in that way.
        major, minor, rest = version.partition("+")[0].split(".", 2)
        label = rest.lstrip(digits)
        numbers = f"{int(major)}.{int(minor)}.{int(rest.removesuffix(label))}"
        return f"{numbers}-{label.removeprefix('-')}".rstrip("-.")


class Python(Ecosystem):
    kind = "pypi"
    usual_index = "/simple"
    _NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
    _ARCHIVE = r"(?:tar(?:\.gz|\.bz2|\.xz)?|tgz|zip)"
    _FILE = re.compile(
        rf"(([\w.]+-[\w.!+]+)-[\w.+-]+\.(?:whl|egg)|([\w.!+-]+)\.{_ARCHIVE})(\.metadata)?", re.ASCII
    )
    _WHOLE_NAME = re.compile(_NAME)
    _MOST_DASHES = 16

    def read(self, path: str, index: str) -> Package | None:
        # The same mirror may serve npm.
        if "/-/" in path and path.endswith(".tgz"):
            return None
        if file := self.read_file(path.rpartition("/")[2]):
            return file
        if page := re.fullmatch(rf"{re.escape(index)}(?:/({self._NAME}))?/?", path):
            return Package(self.plain_name(page[1] or ""))
        # Poetry reads a release's dependencies here.
        beside = re.escape(index.rpartition("/")[0])
        release = re.fullmatch(rf"{beside}/pypi/({self._NAME})/([\w.!+-]+)/json", path, re.ASCII)
        if release and self.plain_version(release[2]):
            return Package(self.plain_name(release[1]), release[2])
        return None

    def read_file(self, name: str) -> Package | None:
        """In an older archive, both the name and the version may hold a dash."""
        if len(name) > 255 or not (match := self._FILE.fullmatch(name)):
            return None
        parts = (match[2] or match[3]).split("-", self._MOST_DASHES)
        for at in range(1, len(parts)):
            project, version = "-".join(parts[:at]), "-".join(parts[at:])
            if self.plain_version(version) and self._WHOLE_NAME.fullmatch(project):
                return Package(self.plain_name(project), version, match[1], is_download=not match[4])
        return None

    def index_path(self, name: str, index: str) -> str:
        return f"{index}/{self.plain_name(name)}/"

    def download_path(self, name: str, version: str, index: str) -> str:
        return f"{index}/{name.replace('-', '_')}-{version}.tar.gz"

    def plain_name(self, name: str) -> str:
        return _python_name(name)

    def plain_version(self, version: str) -> str | None:
        return _python_version(version) if len(version) < 128 else None


# An index repeats its name for each file, and each version for several files.
@lru_cache(maxsize=256)
def _python_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@lru_cache(maxsize=1024)
def _python_version(version: str) -> str | None:
    # Only a policy with this kind of registry needs the library.
    from packaging.version import Version

    try:
        parsed = Version(version)
    except ValueError:
        return None
    # 1.0 and 1.0.0 are one version.
    release = re.sub(r"(?:\.0)+$", "", parsed.base_version)
    return release + str(parsed).removeprefix(parsed.base_version)


class Npm(Ecosystem):
    """Letter case matters: some old packages differ only in that."""

    kind = "npm"
    _PART = r"(?!-/|-$)[A-Za-z0-9~'!()*_.-]+"
    _NAME = rf"(?P<name>(?P<scope>@{_PART}/)?(?P<bare>{_PART}))"
    _VERSION = rf"(?P<version>{_SEMVER})"
    _FOLDER = rf"(?:/[^/@][^/]*)*?/{_NAME}/-"
    _DOWNLOADS = (
        # Some registries repeat the scope or the version before the file's name.
        rf"{_FOLDER}/(?P=scope)?(?P=bare)-{_VERSION}\.tgz",
        rf"{_FOLDER}/{_VERSION}/(?P=bare)-(?P=version)\.tgz",
        # The storage to which cnpmcore redirects.
        rf"/packages/{_NAME}/{_VERSION}/(?P=bare)-(?P=version)\.tgz",
        # GitHub Packages.
        rf"/download/{_NAME}/{_VERSION}/[0-9a-f]{{40,128}}",
    )
    _DOCUMENT = rf"/{_NAME}(?:/(?P<version>{_SEMVER}|latest))?/?"

    def read(self, path: str, index: str) -> Package | None:
        for form in self._DOWNLOADS:
            if match := re.fullmatch(form, path):
                return Package(match["name"], match["version"], is_download=True)
        match = re.fullmatch(re.escape(index) + self._DOCUMENT, path)
        return Package(match["name"], match["version"] or "") if match else None

    def index_path(self, name: str, index: str) -> str:
        return f"{index}/{name.replace('/', '%2f')}"

    def download_path(self, name: str, version: str, index: str) -> str:
        return f"{index}/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"


class Cargo(Ecosystem):
    kind = "cargo"
    _NAME = r"[A-Za-z0-9_-]+"
    _DOWNLOADS = (rf".*/({_NAME})/({_SEMVER})/download", rf".*/({_NAME})[-/]({_SEMVER})\.crate")

    def read(self, path: str, index: str) -> Package | None:
        for form in self._DOWNLOADS:
            if match := re.fullmatch(form, path):
                return Package(match[1], match[2], is_download=True)
        name = path.rpartition("/")[2]
        if re.fullmatch(self._NAME, name) and path == self.index_path(name, index):
            return Package(name)
        return Package() if path == f"{index}/config.json" else None

    def index_path(self, name: str, index: str) -> str:
        name = name.lower()
        folder = {1: "1", 2: "2", 3: f"3/{name[0]}"}.get(len(name), f"{name[:2]}/{name[2:4]}")
        return f"{index}/{folder}/{name}"

    def download_path(self, name: str, version: str, index: str) -> str:
        return f"{index}/{name}/{version}/download"

    def plain_name(self, name: str) -> str:
        return name.lower().replace("_", "-")


PYTHON, NPM, CARGO = Python(), Npm(), Cargo()
ECOSYSTEMS: dict[str, Ecosystem] = {each.kind: each for each in (PYTHON, NPM, CARGO)}
