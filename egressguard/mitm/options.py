"""The addon's `egressguard_*` options, and which of mitmproxy's own it can run beside."""

import re
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import quote

from mitmproxy.addonmanager import Loader
from mitmproxy.addons import dns_resolver, proxyauth, proxyserver, tlsconfig
from mitmproxy.options import Options

from egressguard.config.settings import Settings, declared, read_settings
from egressguard.core.policy.problems import BadValue

PREFIX = "egressguard_"
# Those of mitmproxy's options about connections that still do what they say.
_HONOURED = frozenset(
    [
        "listen_host",
        "listen_port",
        "mode",
        "server",
        "confdir",
        "showhost",
        "stream_large_bodies",
        "content_view_lines_cutoff",
    ]
)
_MODE = re.compile(r"(?:regular|socks5|transparent|upstream:(?P<parent>[^@]+))(?:@.*)?", re.IGNORECASE)


def declare(loader: Loader) -> None:
    for name, setting in declared():
        kind: Any = bool if not setting.read else Sequence[str] if setting.repeatable else str
        default = False if not setting.read else [] if setting.repeatable else setting.default or ""
        loader.add_option(PREFIX + name, kind, default, setting.meaning)


def with_option_names(message: str) -> str:
    """An error is worded for `serve`, whose flags mitmproxy does not have."""
    names = {f"--{name.replace('_', '-')}": PREFIX + name for name, _ in declared()}
    return re.sub(r"(?<!\S)--[a-z-]+", lambda flag: names.get(flag[0], flag[0]), message)


@cache
def _ignored() -> list[str]:
    """The options of the parts of mitmproxy that the guard replaces. All others act through hooks."""
    names = list(Options().keys())
    collector = SimpleNamespace(add_option=lambda name, *_, **__: names.append(name))
    for addon in (
        proxyserver.Proxyserver,
        tlsconfig.TlsConfig,
        proxyauth.ProxyAuth,
        dns_resolver.DnsResolver,
    ):
        cast(Any, addon()).load(collector)
    return sorted(set(names) - _HONOURED)


def objections(options: Options) -> list[str]:
    """Why the guard cannot run with these options. An option that would have no effect counts too."""
    found = [f"the mode {mode} cannot be enforced" for mode in options.mode if not _MODE.fullmatch(mode)]
    unusable = [name for name in _ignored() if name in options and options.has_changed(name)]
    # Releases 12.3.0 to 12.3.2 keep a compromised CA key behind these.
    unusable += [name for name in options.keys() if name.startswith("emudhra") and getattr(options, name)]  # noqa: SIM118
    found += [f"the option {name} cannot be used with the guard" for name in dict.fromkeys(unusable)]
    return found + [
        f"there is no option {name}" for name in options.deferred if name.startswith("egressguard")
    ]


def settings(options: Options) -> Settings:
    """Raises BadValue or StartError."""
    given = {name: getattr(options, PREFIX + name) for name, _ in declared()}
    modes = (_MODE.fullmatch(mode) for mode in options.mode)
    parents = {mode["parent"] for mode in modes if mode and mode["parent"]}
    if len(parents) + bool(given["upstream_proxy"]) > 1:
        raise BadValue("more than one upstream proxy is named", "The guard has one, for all of its listeners")
    if parents:
        scheme, _, location = parents.pop().rpartition("://")
        login = f"{quote(options.upstream_auth, safe=':')}@" if options.upstream_auth else ""
        given["upstream_proxy"] = f"{scheme or 'http'}://{login}{location}"
    elif options.upstream_auth:
        raise BadValue(
            "upstream_auth needs the mode upstream", "Or put the login in egressguard_upstream_proxy"
        )
    return read_settings(given)
