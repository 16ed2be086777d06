"""Whose sign-ins a jail may use, and the sign-in of a profile, which serves every project."""

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from egressguard.config.places import command_line
from egressguard.decrypt.logins.store import STAND_IN, LoginStore, SignIns, UnreadableSignIn
from egressguard.jail import JailError
from egressguard.jail.home import lasting_home, was_given_another
from egressguard.jail.options import Options
from egressguard.jail.streams import say
from egressguard.workspace import files

# In the folder of a profile's sign-ins.
_COPY = "for-each-home"


@dataclass(frozen=True, slots=True)
class _Copy:
    """The file in which the agent kept its stand-ins when `egressguard login` signed it in."""

    sign_in: str
    file: str
    content: str


def profile_owner(name: str) -> str:
    return f"profile {name}"


def with_logins(options: Options, cleanup: ExitStack) -> Options:
    """The options, with their `login_owners`, and with the files of a profile's sign-in. Raises JailError."""
    if options.login_owners:
        return options
    store = LoginStore(options.state)
    own = f"home {options.home}" if options.home else f"run {os.urandom(8).hex()}"
    if not options.home:
        # The stand-ins vanish with the jail's home folder.
        cleanup.callback(shutil.rmtree, store.of(own).folder, ignore_errors=True)
    profiles = list(dict.fromkeys(profile_owner(path.stem) for path in options.profiles))
    options = replace(options, login_owners=(own, *profiles))
    wanted = dict(options.files)
    for step in options.sign_ins:
        # Where the profile itself writes the file, the user has chosen an API key.
        if step.file not in wanted and (copy := _first_live_copy(store, options, step.file)):
            if options.home:
                _set_aside_if_outdated(lasting_home(options.state, options.home), store.of(own), copy)
            wanted = {**step.files, **wanted, step.file: os.fsencode(copy.content)}
    return replace(options, files=wanted)


def _first_live_copy(store: LoginStore, options: Options, file: str) -> _Copy | None:
    for path in options.profiles:
        try:
            if (copy := _live_copy(store.of(profile_owner(path.stem)))) and copy.file == file:
                return copy
        except UnreadableSignIn as error:
            login = command_line("login", path.stem, policy=options.policy, state=options.state)
            raise JailError(f"{error}. Sign in again with `{login}`.") from None
    return None


def _live_copy(sign_ins: SignIns) -> _Copy | None:
    copy = sign_ins.read(_COPY, _Copy)
    return copy if copy and sign_ins.find(copy.sign_in) else None


def _set_aside_if_outdated(home: Path, own: SignIns, copy: _Copy) -> None:
    """A home keeps a file that its agent has changed. That must not keep it on a sign-in that has ended."""
    path = home / copy.file
    with suppress(OSError):
        content = files.read(path)
        if held := _sign_ins_named(content):
            outdated = held.isdisjoint({copy.sign_in, *(each.id for each in own)})
        else:
            # Claude Code takes the stand-ins out of the file when the provider has ended their sign-in.
            outdated = bool(content) and was_given_another(home, copy.file, os.fsencode(copy.content))
        if outdated:
            # It may hold other things too, such as the sign-ins of MCP servers.
            files.write(path.with_name(f"{path.name}.old"), content)
            files.remove(path)
            say(f"the jail now has your newer sign-in. Its earlier file is ~/{copy.file}.old there.")


def _sign_ins_named(content: bytes) -> set[str]:
    return {stand_in[1] for stand_in in STAND_IN.finditer(os.fsdecode(content))}


def keep_for_every_home(sign_ins: SignIns, file: str, content: bytes) -> bool:
    """False if the file holds no stand-in for one of these sign-ins. Raises OSError."""
    named = _sign_ins_named(content)
    with sign_ins.locked():
        if made := [each for each in sign_ins if each.id in named]:
            sign_ins.write(_COPY, asdict(_Copy(made[0].id, file, os.fsdecode(content))))
    return bool(made)
