"""Large sources are converted, or refused with the cause, under a cap on memory and processor time."""

import json
import resource
import subprocess
import sys

import pytest

# Far above what any of these needs, and far below what lines times lines would.
MOST_MEMORY = 400 * 1024 * 1024
MOST_SECONDS = 15
SHARED = "acl shared dstdomain " + " ".join(f"host{number}.test" for number in range(5000))


def repeated(text, count=2000):
    return "".join(text.format(n=n, address=f"10.{n // 256}.{n % 256}.0/24") for n in range(count))


SOURCES = {
    "pairs of hosts": (
        repeated("acl a{n} dstdomain .a{n}.test\nacl d{n} dstdomain no.a{n}.test\n")
        + repeated("http_access deny d{n}\nhttp_access allow a{n}\n"),
        "Entries: 4,000",
    ),
    "pairs of sources": (
        f"{SHARED}\n"
        + repeated("acl s{n} src {address}\nacl a{n} dstdomain a{n}.test\n")
        + repeated("http_access allow s{n} shared\nhttp_access allow s{n} a{n}\nhttp_access deny s{n}\n"),
        "Entries: 7,000",
    ),
    "pairs of ports": (
        repeated("acl p{n} port 1{n:04}-65535\nacl a{n} dstdomain a{n}.test\n")
        + repeated("http_access deny p{n}\nhttp_access allow a{n}\n"),
        "Entries: 2,000",
    ),
    "a list that lines multiply": (
        f"{SHARED}\n" + repeated("acl p{n} port 1{n}\nhttp_access allow shared p{n}\n"),
        "multiply to over",
    ),
    "includes that multiply": ("include 0.conf", "over 10,000 files"),
    "services": (
        json.dumps(
            {
                "services": [
                    {"name": f"a{chr(0x4E00 + n)}", "action": "enforce", "allowed_domains": [f"*.a{n}.test"]}
                    for n in range(2000)
                ],
                "global_deny_list": [f"no{n}.test" for n in range(5000)],
            }
        ),
        "Entries: 2,000",
    ),
    "a long word": (f"a.test\n{'a.' * 200_000}", "Entries: 1."),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))


@pytest.mark.parametrize("name", SOURCES)
def test_a_large_source(tmp_path, name):
    text, expected = SOURCES[name]
    (tmp_path / "source").write_text(text)
    for number in range(15):
        (tmp_path / f"{number}.conf").write_text(f"include {number + 1}.conf\n" * 3 if number < 14 else "")
    program = "from egressguard.cli.init import command; command()"
    command = [
        sys.executable,
        "-c",
        program,
        "--from",
        tmp_path / "source",
        "--policy",
        tmp_path / "new.yaml",
    ]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=120)
    assert expected in result.stdout[:500] + result.stderr, (result.returncode, result.stderr[-500:])
