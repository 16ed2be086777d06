"""A profile's API keys. Each goes to the endpoint that it was set for: the vendor's, or a gateway."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from egressguard.core.policy.hosts import Host, authority
from egressguard.core.policy.model import DEFAULT_CLIENT
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.request import Request
from egressguard.jail.guard import listener_for
from egressguard.jail.options import Options
from egressguard.jail.paths import real
from egressguard.jail.profiles import ApiKey
from egressguard.jail.run_policy import load_run_policy, with_client
from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.encoding import decode_text
from egressguard.policy_file.flags import CREDENTIAL
from egressguard.workspace import files

_URL = re.compile(r"https?://[^/?#@\s]+(/[\w.~%:@=+/-]*)?", re.IGNORECASE | re.ASCII)


class _Gateway(NamedTuple):
    """An endpoint that one of the user's variables puts in the place of an agent's vendor."""

    variable: str
    url: str
    host: Host
    port: int

    @property
    def is_local(self) -> bool:
        return self.host == "localhost" if isinstance(self.host, str) else self.host.is_loopback

    @property
    def takes_credential(self) -> bool:
        """The guard adds a key only inside TLS, and a forwarded port is a raw tunnel."""
        return self.url.lower().startswith("https:") and not self.is_local

    def __str__(self) -> str:
        return f"{self.variable} names {authority(self.host, self.port)}"


def with_api_keys(options: Options, keys: Sequence[ApiKey], program: str) -> Options:
    """`program` is the profile's own, which alone understands `url_args`. Raises BadValue or PolicyError."""
    variables = os.environ | {name: value for name, value in options.env if value is not None}
    # For each, whether it must be given a key.
    gateways: dict[_Gateway, bool] = {}
    # Each key's variable, with the host or URL that gets it.
    sent: list[tuple[str, str]] = []
    for key in keys:
        is_set, target = bool(os.environ.get(key.from_env, "").strip()), key.host
        if name := next((each for each in key.url_env if variables.get(each, "").strip()), None):
            gateway = _read_gateway(name, variables[name].strip())
            options = replace(options, env=(*options.env, (name, gateway.url)))
            if (gateway.host, gateway.port) != (key.host, 443):
                _refuse_unreachable(options, gateway, key.from_env if is_set else None)
                options = _with_arguments(options, program, key.url_args, gateway.url)
                target = gateway.url if gateway.takes_credential else ""
                gateways[gateway] = gateways.get(gateway, False) or (is_set and gateway.takes_credential)
        elif is_set:
            _refuse_unseen_gateway(key)
        if is_set:
            sent += [(key.from_env, target)] if target else []
            flags = [f"{CREDENTIAL}{target}:{key.header}:{key.from_env}"] if target else []
            options = replace(options, allow=(*options.allow, *flags), files={**key.files, **options.files})
    _refuse_mixed_keys(sent)
    if remote := {gateway: needs_key for gateway, needs_key in gateways.items() if not gateway.is_local}:
        _check_policy(options, remote)
    return options


def _read_gateway(variable: str, url: str) -> _Gateway:
    """No message repeats the URL, which may hold a password."""
    with suppress(BadValue):
        if _URL.fullmatch(url):
            request = read_question(url).request
            return _Gateway(variable, url, request.host, request.port)
    fix = "Write it like https://gateway.example.com/v1, with no password or query, or unset it"
    raise BadValue(f"{variable} is not a URL that a key can be sent to", fix)


def _refuse_unreachable(options: Options, gateway: _Gateway, key: str | None) -> None:
    if gateway.is_local and gateway.port not in options.forward:
        fix = f"Pass --forward {gateway.port} to `egressguard run`, or put that flag in your profile"
        raise BadValue(f"{gateway}, and the jail has a loopback of its own", fix)
    if key and not gateway.takes_credential and key not in dict(options.env):
        fix = f"To let the jail read it, pass --env {key} to `egressguard run`, or put that in your profile"
        raise BadValue(f"{gateway}, and {key} can stay outside only for a remote https URL", fix)


def _refuse_mixed_keys(sent: Sequence[tuple[str, str]]) -> None:
    """The guard adds a host's keys to every request there, whichever of its endpoints that is for."""
    for (one, here), (other, there) in combinations(sent, 2):
        first, second = read_question(here).request, read_question(there).request
        is_harmless = first.port == second.port and os.environ[one] == os.environ[other]
        if first.host == second.host and here != there and not is_harmless:
            message = (
                f"{one} and {other} are for different endpoints of {first.host}, and each would get both"
            )
            raise BadValue(message, "Unset one of them")


def _with_arguments(options: Options, program: str, arguments: Sequence[str], url: str) -> Options:
    first, *rest = options.command
    if os.path.basename(first) != os.path.basename(program):
        return options
    return replace(options, command=[first, *(each.replace("{url}", url) for each in arguments), *rest])


def _refuse_unseen_gateway(key: ApiKey) -> None:
    """The jail lacks the agent's own settings, so it would take a gateway's key to the vendor."""
    names = "|".join(re.escape(name).replace("_", "[_-]") for name in (*key.url_env, *key.url_keys))
    setting = re.compile(
        rf"""^(?![ \t]*#).*?(?<![\w-])({names})["']?[ \t]*[:=][ \t]*["']?([^\s"',]+)""", re.I | re.M
    )
    # Agents look for a project's settings in the folders above too.
    here = Path().absolute()
    named = [os.path.expanduser(os.path.expandvars(each)) for each in key.url_files]
    paths = (folder / each for each in named for folder in (here, *here.parents))
    for path in dict.fromkeys(paths):
        text = ""
        with suppress(OSError, UnicodeError):
            text = decode_text(files.read(real(path)))
        for name, value in setting.findall(text):
            if not _names_vendor(value, key.host):
                raise BadValue(
                    f"{path} sets {name}, so {key.from_env} may not be meant for {key.host}",
                    f"Say where the key belongs by exporting {key.url_env[0]}, or unset the key",
                )


def _names_vendor(value: str, host: str) -> bool:
    """By its URL, or by a word such as `openai`."""
    with suppress(ValueError):
        return urlsplit(value).hostname == host or value in host.split(".")
    return False


def _check_policy(options: Options, gateways: Mapping[_Gateway, bool]) -> None:
    policy = load_run_policy(options)
    options = with_client(options, policy)
    # This refuses a --client that the policy lacks.
    listener_for(policy, options.client)
    scope = policy.scope(options.client or DEFAULT_CLIENT)
    for gateway, needs_key in gateways.items():
        tunnel = Request(gateway.host, gateway.port)
        _, verdict = dry_run(scope, tunnel, time.time(), enforce=True)
        if not verdict.passes:
            allow = f"{options.allow_command()} {shlex.quote(authority(gateway.host, gateway.port))}"
            raise BadValue(f"{gateway}, which the policy does not allow", f"Unset it, or run `{allow}`")
        if needs_key and not (verdict.allowing_rule and verdict.allowing_rule.credentials):
            fix = "List that very host in the policy's top-level `allow`, without `protocol: tcp`"
            raise BadValue(f"{gateway}, whose entry cannot be given a key", fix)
