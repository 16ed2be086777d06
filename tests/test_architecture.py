"""What an auditor relies on, held by reading the source."""

import ast
import re
from collections import defaultdict

from tests.lab.guard import ROOT

PACKAGE = ROOT / "egressguard"
SENDING = {
    *(
        "connect",
        "connect_ex",
        "sock_connect",
        "create_connection",
        "open_connection",
        "sendto",
        "sock_sendto",
    ),
    *("create_datagram_endpoint", "create_unix_connection", "open_unix_connection"),
    *("getaddrinfo", "gethostbyname", "urlopen", "HTTPConnection", "HTTPSConnection", "from_url", "Redis"),
}
# Every module outside sandbox/ that may start a conversation, and with whom.
MAY_CONNECT = {
    "asking/socket_client.py": "guards on this machine, at their Unix sockets in the state folder",
    "core/dial.py": "origins, and the parent proxy",
    "core/resolver/servers.py": "nobody: connecting a UDP socket only shows whether there is a route",
    "core/resolver/sockets.py": "DNS servers",
    "core/resolver/system.py": "nobody: it gives getaddrinfo only numeric addresses",
    "limits/store/redis.py": "the Valkey or Redis server that --store names",
    "limits/store/sqlite.py": "nobody: it opens the file that --store names",
    "tools/review/live.py": "its own child process, over a socket pair",
    "serve/listener.py": "its own Unix socket's path, to see whether it is stale",
}


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield str(path.relative_to(PACKAGE)), ast.parse(path.read_text())


def names_used(tree):
    """Whether called or not, so that passing one on as a callback counts too."""
    for node in ast.walk(tree):
        # `flow.connect` runs other addons' hooks for a CONNECT.
        if isinstance(node, ast.Attribute) and ast.unparse(node) != "flow.connect":
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def test_only_the_dialer_connects_to_origins():
    """sandbox/ is left out: it runs inside the sandbox or sets one up, and carries nothing past the guard."""
    connecting = {name for name, tree in modules() if SENDING & set(names_used(tree))}
    assert {name for name in connecting if not name.startswith("sandbox/")} == MAY_CONNECT.keys()


def imports_the_grant(name):
    """The policy editor has a class of the same name."""
    return re.search(
        r"gate\.grant|gate import .*grant|^class Transfer", (PACKAGE / name).read_text(), re.MULTILINE
    )


def test_only_one_method_of_the_gate_makes_a_grant():
    makers = [
        (name, function.name)
        for name, tree in modules()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and re.match(r"(\w+\.)?Grant\(|\S*grant\._replace\(", ast.unparse(call))
    ]
    assert [maker for maker in makers if imports_the_grant(maker[0])] == [
        ("core/gate.py", "_judge_addresses")
    ]


def test_no_check_on_the_way_out_is_an_assert():
    """`python -O` removes those."""
    core = [
        (name, tree) for name, tree in modules() if name.startswith(("gate/", "proxy/", "protocols/", "net/"))
    ]
    assert [name for name, tree in core if any(isinstance(node, ast.Assert) for node in ast.walk(tree))] == []


def test_the_files_that_the_architecture_page_lists_exist():
    listed = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert (
        listed
        and [name for name in listed if not (PACKAGE / name).exists() and not (ROOT / name).exists()] == []
    )


def compiled_modules():
    (listed,) = [
        ast.literal_eval(node.value)
        for node in ast.parse((ROOT / "setup.py").read_text()).body
        if isinstance(node, ast.Assign) and node.targets[0].id == "COMPILED"
    ]
    wanted = {f"{folder}/{name}.py" for folder, names in listed.items() for name in names.split()}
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
