"""Files on the standard streams of `run`."""

import os
import subprocess

import pytest

from tests.sandbox.jail_lab import Jail, write

# With these, `run` prints nothing of its own.
QUIET = ("--name=quiet", "--allow=a.test")


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        yield jail


def test_the_jail_cannot_write_to_the_file_on_its_input(jail):
    file = write(jail.folder / "input", "precious\n")
    with file.open() as stdin:
        jail.launch("sh", "-c", "cat /dev/stdin; echo lost > /dev/stdin; chmod 0 /dev/stdin", stdin=stdin)
        assert jail.process.communicate(timeout=60)[0] == "precious\n"
    assert (file.read_text(), file.stat().st_mode & 0o600) == ("precious\n", 0o600)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_jail_can_only_add_to_the_file_on_its_output(jail, stream):
    file = write(jail.folder / "output", "earlier\n")
    script = f"exec 3</dev/{stream}; timeout 0.2 head -1 <&3 | tr a-z A-Z; echo later > /dev/{stream}"
    with file.open("a") as output:
        assert jail.launch(*QUIET, "sh", "-c", script, **{stream: output}).finish() == 0
    assert file.read_text() == "earlier\nlater\n"


def test_output_and_errors_in_one_file_keep_their_order_and_none_is_lost(jail):
    script = "for n in $(seq 1 2 9999); do echo $n; echo $((n + 1)) >&2; done; seq 10001 900000; exit 3"
    with (jail.folder / "output").open("w") as output:
        jail.launch(*QUIET, "sh", "-c", script, stdout=output, stderr=subprocess.STDOUT)
        assert jail.finish() == 3
    assert (jail.folder / "output").read_text().split() == list(map(str, range(1, 900_001)))


def test_a_large_file_passes_whole_from_where_the_caller_left_it(jail):
    (jail.folder / "input").write_bytes(content := os.urandom(5_000_000))
    with (jail.folder / "input").open("rb", 0) as stdin, (jail.folder / "output").open("wb") as output:
        stdin.seek(7)
        assert jail.launch("cat", stdin=stdin, stdout=output).finish() == 0
        assert stdin.tell() == len(content)
    assert (jail.folder / "output").read_bytes() == content[7:]


@pytest.mark.parametrize("lines", [3, 300_000])
def test_input_that_the_command_leaves_is_there_for_the_next_reader(jail, lines):
    file = write(jail.folder / "input", "".join(f"{number}\n" for number in range(lines)))
    with file.open("rb", 0) as stdin:
        for script, rest in (("true", 0), ("read line", 2), ("read line; exec <&-; sleep 0.2", 4)):
            assert jail.launch("sh", "-ec", script, stdin=stdin).finish() == 0
            assert stdin.tell() == rest


def test_input_that_cannot_be_read_is_an_error(jail):
    with (jail.folder / "input").open("w") as stdin:
        assert jail.launch("cat", stdin=stdin).finish() == 125
    assert "cannot read standard input: Bad file descriptor." in jail.messages
