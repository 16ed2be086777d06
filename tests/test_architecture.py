"""What an auditor relies on, held by reading the source. import-linter holds the imports between packages."""

import ast
import inspect
import re
import sys
import tomllib
from collections import defaultdict

import pytest

from egressguard.core.grant import Grant
from tests.lab.guard import ROOT

PACKAGE = ROOT / "egressguard"
# A module gets one of these powers by importing a library, or by using a name of asyncio, os or a socket.
SOCKET_LIBRARIES = (
    *("socket", "_socket", "socketserver", "ssl", "ctypes", "http.client", "urllib.request", "xmlrpc"),
    *("ftplib", "smtplib", "redis", "dns.resolver", "dns.asyncresolver", "dns.query", "dns.asyncquery"),
    *("egressguard.core.net.poller.Socket", "logging.handlers"),
)
SOCKET_NAMES = {"open_connection", "open_unix_connection", "create_datagram_endpoint"}
SENDING_NAMES = SOCKET_NAMES | {
    *("connect", "connect_ex", "sock_connect", "create_connection", "create_unix_connection"),
    *("sendto", "sendmsg", "sock_sendto", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo"),
    *("urlopen", "HTTPConnection", "HTTPSConnection", "from_url", "Redis"),
}
PROCESS_LIBRARIES = ("subprocess", "multiprocessing", "pty", "runpy", "webbrowser", "asyncio.subprocess")
PROCESS_NAMES = re.compile(
    r"(create_)?subprocess_(exec|shell)|os\.(system|popen|fork|forkpty|exec[lv]p?e?|(posix_)?spawn\w*)"
)


def listed(power):
    """The modules that tests/powers.toml allows a power."""
    return set(tomllib.loads((ROOT / "tests" / "powers.toml").read_text())[power])


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield str(path.relative_to(PACKAGE)), ast.parse(path.read_text())


def imported(tree):
    """Dotted names, whatever they are bound to. A string that is given to an import function counts too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(r"import", ast.unparse(node.func)):
            yield from (str(each.value) for each in node.args if isinstance(each, ast.Constant))


def imports_any(tree, libraries):
    return any(f"{name}.".startswith(f"{library}.") for name in imported(tree) for library in libraries)


def names_used(tree):
    """Whether called or not, so that passing one on as a callback counts too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
            # `flow.connect` runs other addons' hooks for a CONNECT.
            if ast.unparse(node) != "flow.connect":
                yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (name for each in node.names for name in (each.name, f"{node.module}.{each.name}"))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
            yield from (str(each.value) for each in node.args if isinstance(each, ast.Constant))


def has_sockets(tree):
    return imports_any(tree, SOCKET_LIBRARIES) or bool(SOCKET_NAMES & set(names_used(tree)))


def connects(tree):
    return bool(SENDING_NAMES & set(names_used(tree)))


def starts_processes(tree):
    return imports_any(tree, PROCESS_LIBRARIES) or any(map(PROCESS_NAMES.fullmatch, names_used(tree)))


POWERS = {"sockets": has_sockets, "connects": connects, "processes": starts_processes}


@pytest.mark.parametrize("power", POWERS)
def test_only_the_listed_modules_have_a_power(power):
    """guest/ is left out. It runs inside the sandbox, and the guard trusts nothing that it does."""
    found = {name for name, tree in modules() if not name.startswith("guest/") and POWERS[power](tree)}
    assert found == listed(power)


@pytest.mark.parametrize(
    ("power", "source"),
    [
        ("sockets", "import socket as s"),
        ("sockets", "from socket import create_connection as harmless"),
        ("sockets", "def f():\n    from http import client"),
        ("sockets", "s = __import__('socket')"),
        ("sockets", "s = importlib.import_module('_socket')"),
        ("sockets", "from egressguard.core.net.poller import Socket as S"),
        ("sockets", "opener = asyncio.open_connection"),
        ("connects", "socket.create_connection(address)"),
        ("connects", "loop.call_soon(sock.connect_ex, address)"),
        ("connects", "getattr(sock, 'connect')(address)"),
        ("processes", "from subprocess import run"),
        ("processes", "from os import system as harmless"),
        ("processes", "os.posix_spawnp('curl', [], {})"),
        ("processes", "await loop.subprocess_exec(factory, 'curl')"),
    ],
)
def test_each_way_to_a_power_is_seen(power, source):
    assert POWERS[power](ast.parse(source))
    assert not POWERS[power](ast.parse("import os, asyncio\nfrom urllib.parse import quote"))


def foreign_to_the_guest(tree):
    """The imports that are neither of the standard library nor of guest/."""
    return [
        name
        for name in imported(tree)
        if name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith("egressguard.guest.")
    ]


def test_the_guest_imports_only_the_standard_library_and_itself():
    """It runs in other people's images, which have none of our dependencies."""
    found = {name: foreign_to_the_guest(tree) for name, tree in modules() if name.startswith("guest/")}
    assert found and not any(found.values()), found


@pytest.mark.parametrize(
    "source",
    [
        "import click",
        "from egressguard.core.policy.text import printable",
        "from egressguard import config",
        "from ..core import gate",
        "def f():\n    importlib.import_module('yaml')",
    ],
)
def test_each_import_that_is_foreign_to_the_guest_is_seen(source):
    assert foreign_to_the_guest(ast.parse(source))


def ways_to_a_grant(tree):
    """The functions that could make a grant or change one."""
    annotations = {
        id(inner)
        for node in ast.walk(tree)
        for part in (getattr(node, "annotation", None), getattr(node, "returns", None))
        if part
        for inner in ast.walk(part)
    }

    def could(node):
        if isinstance(node, ast.alias):
            return node.name == "Grant" and node.asname is not None
        if isinstance(node, ast.Call):
            # A copy, or a new object of another's class.
            pattern = (
                r"(copy\.)?(deep)?copy\(.*grant|type\(.*\)\(|.*__(class|setattr|new)__\(|setattr\(.*grant"
            )
            return re.match(pattern, ast.unparse(node))
        return ast.unparse(node).rpartition(".")[2] == "Grant" if isinstance(node, ast.expr) else False

    def search(node, function):
        if id(node) not in annotations and could(node):
            yield function
        for child in ast.iter_child_nodes(node):
            is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            yield from search(child, node.name if is_function else function)

    return set(search(tree, None))


def test_only_one_method_of_the_gate_makes_a_grant():
    """tools/ is left out, since nothing that dials imports it."""
    found = [
        (name, way)
        for name, tree in modules()
        if not name.startswith("tools/")
        for way in ways_to_a_grant(tree)
    ]
    assert found == [("core/gate.py", "_grant")]


@pytest.mark.parametrize(
    "source",
    [
        "Grant(*parts)",
        "Grant._make(parts)",
        "make = grant_module.Grant",
        "from egressguard.core.grant import Grant as Permit",
        "type(permit)(*parts)",
        "permit.__class__(*parts)",
        "copy.copy(transfer.grant)",
        "object.__setattr__(permit, 'addresses', others)",
    ],
)
def test_each_way_to_a_grant_is_seen(source):
    assert ways_to_a_grant(ast.parse(f"def evade(permit: Grant) -> Grant:\n    {source}")) == {"evade"}
    assert not ways_to_a_grant(ast.parse("def use(permit: Grant) -> Grant | None:\n    return permit"))


def test_a_grant_cannot_be_copied_with_other_addresses_or_changed():
    """Strict mypy refuses an assignment to a `Final` attribute, and so does the compiled build."""
    assert not any(
        hasattr(Grant, name) for name in ("_replace", "_make", "__replace__", "__dataclass_fields__")
    )
    tree = ast.parse(inspect.getsource(Grant))
    final = [
        node.target.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.AnnAssign) and "Final" in ast.unparse(node.annotation)
    ]
    assert sorted(final) == sorted(Grant.__slots__)


def test_no_check_on_the_way_out_is_an_assert():
    """`python -O` removes those."""
    core = [
        (name, tree)
        for name, tree in modules()
        if name.startswith(("core/", "decrypt/", "limits/", "tokens/", "asking/"))
    ]
    assert [name for name, tree in core if any(isinstance(node, ast.Assert) for node in ast.walk(tree))] == []


@pytest.mark.parametrize("page", ["architecture.md", "audit.md"])
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.\w+)`", (ROOT / "docs" / page).read_text())
    assert (
        named and [name for name in named if not ((PACKAGE / name).exists() or (ROOT / name).exists())] == []
    )


def compiled_modules():
    (named,) = [
        ast.literal_eval(node.value)
        for node in ast.parse((ROOT / "setup.py").read_text()).body
        if isinstance(node, ast.Assign) and node.targets[0].id == "COMPILED"
    ]
    wanted = {f"{folder}/{name}.py" for folder, names in named.items() for name in names.split()}
    found = [(name, tree) for name, tree in modules() if name in wanted]
    assert len(found) == len(wanted)
    return found


def test_compiled_code_never_waits_while_it_handles_an_exception():
    """Other tasks would see that exception as their own for as long as the wait lasts."""
    waiting = [
        name
        for name, tree in compiled_modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Try)
        for part in (*node.handlers, *node.finalbody)
        if any(isinstance(inner, ast.Await) for inner in ast.walk(part))
    ]
    assert waiting == []


def test_compiled_code_gives_each_type_of_exception_its_own_name():
    """mypyc gives a name the type of its first `except`. A second type raises TypeError there, and leaks."""
    types = defaultdict(set)
    for name, tree in compiled_modules():
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                for node in ast.walk(function):
                    if isinstance(node, ast.ExceptHandler) and node.name:
                        types[name, function.lineno, node.name].add(ast.unparse(node.type))
    assert types and [place for place, caught in types.items() if len(caught) > 1] == []
