"""The flags of `run`. Each is declared once, for the command line, profiles and `egressguard.run`."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from egressguard.config import settings
from egressguard.config.limits import read_limits
from egressguard.config.places import last_policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.guest.relay.names import DEFAULT_RANGE, read_range
from egressguard.jail.api_keys import with_api_keys
from egressguard.jail.network import read_forwarded, read_published
from egressguard.jail.options import RELAY_IMAGE, Options, read_name
from egressguard.jail.profiles import Flag, Given, Profile
from egressguard.jail.streams import say
from egressguard.jail.view import read_mount
from egressguard.policy_file.fields import did_you_mean
from egressguard.policy_file.loading import read_preset
from egressguard.policy_file.units import read_duration, read_size

# Docker refuses less.
_LEAST_MEMORY = 6 * 1024**2


def _read_log(text: str) -> Path:
    if path := settings.read_log_path(text):
        return path
    raise BadValue("standard output belongs to the command", "Name a file")


def _checked(read: Callable[[str], object]) -> Callable[[str], str]:
    """Text for the guard, whose mistakes are found before anything starts."""

    def check(text: str) -> str:
        read(text)
        return text

    return check


def _read_variable(text: str) -> tuple[str, str | None]:
    """No message repeats the text: it may hold a secret."""
    name, separator, value = text.partition("=")
    if not (name.isascii() and name.isidentifier()):
        raise BadValue("this is not a variable's name", "Write it like NAME or NAME=VALUE")
    return name, value if separator else None


def _read_range(text: str) -> IPv4Network:
    try:
        return read_range(text)
    except ValueError as error:
        raise BadValue(str(error), "Choose a range that your programs never dial") from None


def _read_timeout(text: str) -> float:
    if (seconds := read_duration(text)) <= 0:
        raise BadValue("the command would have no time at all", "Leave --timeout out for no limit")
    return seconds


def _read_guard(text: str) -> Path:
    if not text.startswith("unix:") or text == "unix:":
        raise BadValue(
            f"{quoted(text)} is not a Unix socket", "Write it like unix:/run/egressguard/proxy.sock"
        )
    return settings.read_path(text.removeprefix("unix:"))


def _read_image(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9\[][!-~]*", text):
        raise BadValue(f"{quoted(text)} is not an image's name", "Write it like my-agent or my-agent:1.2")
    return text


def _read_memory(text: str) -> int:
    """Docker's 512m and 2g count too."""
    if (size := read_size(re.sub(r"(?i)([kmgt])$", r"\1iB", text))) < _LEAST_MEMORY:
        raise BadValue(f"no container starts in {quoted(text)}", "Write it like 512MB or 4GB")
    return size


def _read_cpus(text: str) -> float:
    if not (re.fullmatch(r"[0-9]{0,4}\.?[0-9]{1,2}", text) and float(text)):
        raise BadValue(f"{quoted(text)} is not a number of processors", "Write it like 2 or 0.5")
    return float(text)


def _read_ask_command(text: str) -> str:
    if text.lstrip().startswith(("./", "../")):
        raise BadValue("it does not run in the working directory, which is the jail's", "Give the whole path")
    return text


def _several(meaning: str, metavar: str, read: Callable[[str], object]) -> Flag:
    return Flag(f"{meaning} Repeatable.", metavar, read, repeatable=True)


FLAGS = {
    "profile": Flag(
        "Saved flags: your own, or claude, codex, gemini or aider.", "NAME", str, repeatable=True
    ),
    "image": Flag("Run CMD in a Docker container of this image, in place of the jail.", "IMAGE", _read_image),
    "relay-image": Flag(
        f"With --image, any image with Python 3.9+, for the relay.  [default: {RELAY_IMAGE}]",
        "IMAGE",
        _read_image,
    ),
    "memory": Flag("With --image, the most memory.  [default: half the machine's]", "SIZE", _read_memory),
    "cpus": Flag("With --image, the most processors.", "N", _read_cpus),
    "guard": Flag("Use a guard that is already serving, and start none.", "unix:PATH", _read_guard),
    "key": Flag(
        "With --guard and --client, sign a token for this run and its --allow.", "FILE", settings.read_path
    ),
    "verify": Flag("Run `verify` in the sandbox first, and exit with 125 if it fails."),
    "overlay": Flag("Work in a private copy of the project (the default), or in the real folder."),
    "no-overlay": Flag("Share the real folder, with git's folders read-only."),
    "include": _several("Give the workspace a file or folder that git ignores.", "PATH", str),
    "fresh": Flag("Start a new workspace, without the work that waits in the last one."),
    "apply": Flag("If CMD succeeds, apply its unmarked changes, or exit with 1. It implies --fresh."),
    "home": Flag("A private home folder that lasts between runs.", "NAME", read_name),
    "project-home": Flag("Like --home, but a separate folder for each project.", "NAME", read_name),
    "name": Flag("The run's name in the log, and the workspace to use.", "NAME", read_name),
    "timeout": Flag("End the command after 90s, 10m, 8h...", "DURATION", _read_timeout),
    "fail-on-refusal": Flag("Exit with 1 if CMD succeeds but something was refused."),
    "ask": Flag("Hold a request for an unlisted host until you answer: Ctrl-] or `egressguard asks`."),
    "ask-command": Flag(
        "Ask by running this outside the jail. Exit 0 is yes, 1 no.", "CMD", _read_ask_command
    ),
    "admin": Flag("Serve the review page and the metrics there.", "HOST:PORT", _checked(settings.read_admin)),
    "policy": Flag(
        "The policy file.  [default: egressguard/policy.yaml in your config folder]",
        "FILE",
        settings.read_path,
    ),
    "allow": _several("Allow a host beside the policy's.", "HOST", str),
    "preset": _several("Allow a preset's hosts, unless the policy lists them.", "NAME", read_preset),
    "report": Flag("Let unlisted public hosts through, and log them as would_deny."),
    "mount": _several("Share a folder, file or socket; with :ro, read-only.", "PATH[:DEST][:ro]", read_mount),
    "hide": _several("Keep a file, folder or glob from the jail.", "PATH", str),
    "env": _several("Pass a variable in.", "NAME[=VALUE]", _read_variable),
    "publish": _several(
        "Make a server in the jail reachable on this machine's 127.0.0.1.", "[OUTSIDE:]PORT", read_published
    ),
    "forward": _several(
        "Make this machine's 127.0.0.1:PORT appear in the jail, through the guard.", "PORT", read_forwarded
    ),
    "no-capture": Flag("Serve only programs that use the proxy variables."),
    "capture-range": Flag(
        f"The addresses that stand in for names in the jail.  [default: {DEFAULT_RANGE}]",
        "RANGE",
        _read_range,
    ),
    "expose-home": Flag("Accept your home folder, or /, as the working directory."),
    "client": Flag("Which of the policy's clients the jail is.", "NAME", str),
    "log": Flag("The decision log.  [default: in your state folder]", "FILE", _read_log),
    "state": Flag("Where the CA is kept.", "DIR", settings.read_path),
    "dns": _several("A DNS server for the guard.", "IP[:PORT]", _checked(settings.read_dns_server)),
    "upstream-ca": Flag("More roots to trust, for the guard and the jail.", "FILE", settings.read_path),
    "upstream-proxy": Flag("Send everything through this HTTP proxy.", "URL", _checked(settings.read_parent)),
    "upstream-resolves": Flag("Pass names to the upstream proxy. Their addresses go unchecked."),
    "upstream-direct": _several(
        "Reach this without the upstream proxy.", "HOST_OR_RANGE", _checked(settings.read_direct)
    ),
    "limit": _several(
        "Change a limit of the guard.", "NAME=VALUE", _checked(lambda text: read_limits([text]))
    ),
}


def read_options(command: Sequence[str], given: Sequence[Given], defaults: Iterable[Given] = ()) -> Options:
    """Raises BadValue, or PolicyError for mistakes in a profile.

    The profiles' flags go before those given, which so add to them or replace them. A default counts only if
    neither has its flag.
    """
    profile = Profile()
    for name in dict.fromkeys(text for flag, text in given if flag == "profile" and text is not None):
        profile.add(name, FLAGS)
    texts = _by_flag(defaults) | _by_flag([*profile.flags, *given])
    texts.pop("profile", None)
    values = {flag.replace("-", "_"): _read(flag, each) for flag, each in texts.items()}
    if not (command := command or profile.command):
        raise BadValue("there is no command to run", "Give one after --, or as a profile's `command`")
    values |= {"sign_ins": profile.sign_ins, "profile_rules": profile.rules, "unasked": profile.unasked}
    if profile.command and os.path.basename(command[0]) == os.path.basename(profile.command[0]):
        values |= {"agent": [command[0], *profile.command[1:]], "resume": profile.resume}
    values |= {"share": profile.share, "share_from": profile.share_from, "instructions": profile.instructions}
    options = Options(command, profile.paths, profile.files, **values)
    return with_api_keys(options, profile.keys, (profile.command or command)[0])


def _by_flag(given: Iterable[Given]) -> dict[str, list[str | None]]:
    texts: dict[str, list[str | None]] = {}
    for flag, text in given:
        if flag not in FLAGS:
            raise BadValue(f"there is no flag --{flag}", did_you_mean(flag, list(FLAGS)))
        if bool(FLAGS[flag].read) == (text is None):
            raise BadValue(
                f"--{flag} takes {'a' if text is None else 'no'} value", "See `egressguard run --help`"
            )
        if flag == "overlay":
            texts.pop("no-overlay", None)
        else:
            texts.setdefault(flag, []).append(text)
    return texts


def _read(name: str, texts: Sequence[Any]) -> Any:
    flag = FLAGS[name]
    if not flag.read:
        return True
    if name == "policy":
        return last_policy(list(map(settings.read_path, texts)), say)
    try:
        return tuple(map(flag.read, texts)) if flag.repeatable else flag.read(texts[-1])
    except BadValue as error:
        raise BadValue(f"--{name}: {error.message}", error.fix) from None
