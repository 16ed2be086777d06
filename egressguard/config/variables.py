"""The one table of variables that point a sandbox's programs at the guard."""

import posixpath
import shlex
from urllib.parse import urlsplit

from egressguard.config.trust import BUNDLE_FILE, JAVA_FILE, settings_files

DEFAULT_PROXY = "http://127.0.0.1:3128"
SSH_RELAY = "egressguard relay --stdio"

# These names bypass the proxy, so that the sandbox reaches its own servers. Through the guard, they would
# mean the guard's machine.
_OWN_LOOPBACK = "localhost,127.0.0.1,::1"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    # A `cafile` in any npmrc would hide NODE_EXTRA_CA_CERTS.
    "npm_config_cafile",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
# A captured sandbox with the CA in its system stores needs none of these. Each would win over a setting of
# the user's, such as git's core.sshCommand, npm's cafile or ~/.wgetrc.
_OVERRIDING = (
    *("GIT_SSH_COMMAND", "GIT_SSL_CAINFO", "GIT_HTTP_PROXY_AUTHMETHOD", "JAVA_TOOL_OPTIONS", "WGETRC"),
    *("APT_CONFIG", "CURL_CA_BUNDLE", "PIP_CERT", "npm_config_cafile", "CARGO_HTTP_CAINFO"),
)


def captured_variables(proxy: str, trust: str) -> dict[str, str]:
    """For a captured sandbox with the CA in its system stores. The proxy gives clearer refusals."""
    variables = client_variables(proxy, trust)
    # A program that understands these connects directly, and sees its own server's errors as they are.
    variables["NO_PROXY"] = variables["no_proxy"] = f"{_OWN_LOOPBACK},0.0.0.0,127.0.0.0/8"
    return {name: value for name, value in variables.items() if name not in _OVERRIDING}


def client_variables(proxy: str, trust: str | None = None, ssh_relay: str | None = None) -> dict[str, str]:
    """`trust` is the guard's public folder as the sandbox sees it.

    `ssh_relay` is the shell command for ssh's ProxyCommand, without HOST:PORT.
    """
    variables = {}
    # Some clients read only the lower case, and some prefer the upper.
    for name, value in (("HTTPS_PROXY", proxy), ("HTTP_PROXY", proxy), ("NO_PROXY", _OWN_LOOPBACK)):
        variables[name] = variables[name.lower()] = value
    variables["NODE_USE_ENV_PROXY"] = "1"
    # Otherwise git sends its token only after a 407, and a guard with a `default` client sends none.
    variables["GIT_HTTP_PROXY_AUTHMETHOD"] = "basic"
    if ssh_relay:
        option = f"ProxyCommand={ssh_relay.replace('%', '%%')} %h:%p"
        variables["GIT_SSH_COMMAND"] = shlex.join(["ssh", "-o", option])
    variables["JAVA_TOOL_OPTIONS"] = _java_options(proxy, trust)
    if trust:
        variables |= dict.fromkeys(_BUNDLE_VARIABLES, posixpath.join(trust, BUNDLE_FILE))
        variables |= settings_files(posixpath.normpath(trust))
    return variables


def _java_options(proxy: str, trust: str | None) -> str:
    """The options for the JVM.

    They leave out the proxy's password, because every JVM prints them as it starts.
    """
    url = urlsplit(proxy)
    options = []
    for scheme in ("http", "https"):
        options += [f"-D{scheme}.proxyHost={url.hostname}", f"-D{scheme}.proxyPort={url.port or 80}"]
    if trust:
        options.append(f"-Djavax.net.ssl.trustStore={posixpath.join(trust, JAVA_FILE)}")
    # The JVM reads quotes as a shell does.
    return shlex.join(options)
