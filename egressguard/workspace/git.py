"""Running git: in the user's repositories, in our own, and confined wherever it reads what the jail wrote."""

import os
import re
import resource
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO

from egressguard.workspace import WorkspaceError

DEPENDENCY_FOLDERS = ("node_modules", ".venv", "venv", "vendor", "target")
LARGEST_PACK = 4 * 1024**3
_LARGEST_ANSWER = 256 * 1024**2
_MOST_MEMORY = 4 * 1024**3
_OLDEST_VERSION = (2, 38)
# Not all of /usr, since a project may lie in /usr/src, with its secrets.
_SYSTEM = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib"),
    *("/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store"),
)
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL"),
    *("--new-session", "--die-with-parent", "--dev", "/dev"),
)
_OPTIONS = ("-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null")
# Nothing is downloaded on the jail's word, not even an object that a partial clone lacks.
_ALWAYS = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "GIT_NO_REPLACE_OBJECTS": "1", "LC_ALL": "C"}
_WITHOUT_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "PATH": os.defpath, **_ALWAYS}
# Any other variable of git's, such as GIT_DIR in a hook, would point it at another repository.
_USERS_VARIABLES = re.compile(r"(?!GIT_)|GIT_(CONFIG_|AUTHOR_|COMMITTER_|EXEC_PATH)")


class GitError(WorkspaceError):
    """Git failed, or passed a limit on its time or size."""


class NoSandbox(WorkspaceError):
    """Bubblewrap would not start."""


def joined(names: Iterable[str]) -> str:
    return "".join(f"{name}\0" for name in names)


def split(answer: str) -> list[str]:
    return answer.split("\0")[:-1]


def _set_limits() -> None:
    for kind, most in ((resource.RLIMIT_FSIZE, LARGEST_PACK), (resource.RLIMIT_DATA, _MOST_MEMORY)):
        if not 0 <= resource.getrlimit(kind)[0] <= most:
            resource.setrlimit(kind, (most, most))


@dataclass(frozen=True, slots=True)
class Runner:
    """Runs git in one place. Each call raises GitError."""

    program: Sequence[str]
    variables: Mapping[str, str]
    folder: Path = Path("/")
    # Where output is collected. With it, git's memory and output are limited, since the jail chose its input.
    scratch: Path | None = None
    syscall_filter: Callable[[], int] | None = None

    def using(self, **variables: object) -> "Runner":
        return replace(self, variables={**self.variables, **{k: str(v) for k, v in variables.items()}})

    def __call__(
        self,
        *arguments: str,
        given: str | IO[bytes] = "",
        into: IO[bytes] | None = None,
        accept: Container[int] = (0,),
        seconds: float = 600,
    ) -> str:
        """Git's output, unless it goes `into` a file. `accept` holds the exit statuses that are no error."""
        with ExitStack() as cleanup:
            output, errors = (cleanup.enter_context(self._collector()) for _ in range(2))
            command, handles = [*self.program, *_OPTIONS, *arguments], []
            if self.syscall_filter:
                handles.append(self.syscall_filter())
                cleanup.callback(os.close, handles[0])
                command[1:1] = ["--seccomp", str(handles[0])]
            with subprocess.Popen(
                command,
                stdin=subprocess.PIPE if isinstance(given, str) else given,
                stdout=into or output,
                stderr=errors,
                cwd=self.folder,
                env=self.variables,
                pass_fds=handles,
                preexec_fn=_set_limits if self.scratch else None,
            ) as process:
                # With a timeout of its own, `subprocess` would poll, and add up to 50 ms to every call.
                (timer := threading.Timer(seconds, process.kill)).start()
                try:
                    process.communicate(os.fsencode(given) if isinstance(given, str) else None)
                finally:
                    timer.cancel()
                    timer.join()
            if (status := process.returncode) == -signal.SIGKILL:
                raise GitError(f"git {arguments[0]} was killed, or took more than {seconds:.0f} seconds")
            if status not in accept:
                errors.seek(0)
                said = " ".join(os.fsdecode(errors.read(1000)).split())
                raise GitError(f"git {arguments[0]} failed: {said or f'it ended with status {status}'}")
            if output.seek(0, os.SEEK_END) > _LARGEST_ANSWER:
                raise GitError(f"git {arguments[0]} printed more than {_LARGEST_ANSWER // 1024**2} MB")
            output.seek(0)
            return os.fsdecode(output.read())

    def line(self, *arguments: str, given: str | IO[bytes] = "", accept: Container[int] = (0,)) -> str:
        return self(*arguments, given=given, accept=accept).removesuffix("\n")

    def _collector(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.scratch)


class Git:
    """`syscall_filter` gives the jail's seccomp filter. No program is taken from a `distrusted` folder."""

    def __init__(self, syscall_filter: Callable[[], int], distrusted: Iterable[Path]) -> None:
        self._filter = syscall_filter
        self._distrusted = list(distrusted)

    def _programs(self, name: str, folders: Iterable[str]) -> Iterator[Path]:
        for path in (Path(folder, name) for folder in folders if os.path.isabs(folder)):
            places = (path, Path(os.path.realpath(path)))
            is_planted = any(place.is_relative_to(each) for place in places for each in self._distrusted)
            # A jail in another project may have written to that project's virtual environment.
            is_planted |= not set(path.parts).isdisjoint(DEPENDENCY_FOLDERS)
            if not is_planted and os.path.isfile(path) and os.access(path, os.X_OK):
                yield path

    @cached_property
    def _installation(self) -> tuple[str, list[str]]:
        """The first git on PATH that is new enough and runs confined, and bubblewrap's command for it."""
        bubblewrap = next(self._programs("bwrap", ["/usr/bin", "/bin", *os.get_exec_path()]), None)
        if not bubblewrap:
            raise WorkspaceError(
                "bubblewrap is not installed. Install it, as with: sudo apt install bubblewrap"
            )
        failure = WorkspaceError(
            "a workspace needs git 2.38 or later. Install it, or pass --no-overlay to work in place."
        )
        for found in self._programs("git", [*os.get_exec_path(), "/usr/local/bin", "/usr/bin"]):
            program = Path(os.path.realpath(found))
            sandbox = [str(bubblewrap), *_ISOLATION]
            for path in (*_SYSTEM, str(program), str(program.parent.parent / "lib")):
                sandbox += ["--ro-bind-try", path, path]
            # The loader needs /proc to find the libraries of a git that is installed outside the system.
            sandbox += ["--proc", "/proc", "--remount-ro", "/proc"]
            probe = Runner([*sandbox, str(program)], _WITHOUT_SETTINGS, syscall_filter=self._filter)
            try:
                version = tuple(map(int, re.findall(r"\d+", probe("version"))[:2]))
            except GitError as error:
                failure = NoSandbox(f"the jail cannot be built: {str(error).partition(': ')[2]}")
                continue
            if version >= _OLDEST_VERSION:
                return str(program), sandbox
        raise failure

    def of_user(self, tree: Path) -> Runner:
        """With the user's own settings, in the repository whose working tree is exactly `tree`."""
        variables = {name: value for name, value in os.environ.items() if _USERS_VARIABLES.match(name)}
        variables |= {"GIT_CEILING_DIRECTORIES": str(tree.parent), "GIT_OPTIONAL_LOCKS": "0", **_ALWAYS}
        return Runner([self._installation[0]], variables, tree)

    def own(self, git_folder: Path, scratch: Path | None = None) -> Runner:
        """In a repository that the jail has never been able to write to."""
        variables = {**_WITHOUT_SETTINGS, "GIT_DIR": str(git_folder)}
        return Runner([self._installation[0]], variables, scratch=scratch)

    def confined(self, mounts: Iterable[object], folder: Path, scratch: Path) -> Runner:
        """With no network and none of the user's files, apart from bubblewrap's `mounts`."""
        program, sandbox = self._installation
        command = [*sandbox, *map(str, mounts), "--chdir", str(folder), program]
        return Runner(command, _WITHOUT_SETTINGS, scratch=scratch, syscall_filter=self._filter)

    def create(self, git_folder: Path, object_format: str) -> Runner:
        """Makes an empty bare repository, unless there is one."""
        runner = self.own(git_folder)
        if not (git_folder / "objects/pack").exists():
            git_folder.mkdir(parents=True, exist_ok=True)
            runner("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}")
        return runner
