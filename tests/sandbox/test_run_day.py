"""Profiles, a lasting home, hidden and moved paths, names and deadlines."""

import os
from contextlib import suppress

import pytest

from tests.sandbox.jail_lab import Jail, write


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        yield jail


def run(jail, script, *flags):
    assert jail.run(script, *flags) == 0, jail.messages


def test_a_home_lasts_and_is_its_own(jail):
    write(jail.home / ".gitconfig", "[user]\nname = Before\n")
    write(jail.home / "tools/bin/tool", "#!/bin/sh").chmod(0o755)
    (jail.home / "bin").symlink_to("tools/bin")
    jail.environment["PATH"] += f":{jail.home}/bin"
    run(jail, "echo token > ~/login; touch made; tool; git config user.name | grep Before", "--home=one")
    write(jail.home / ".gitconfig", "[user]\nname = After\n")
    run(jail, "grep token ~/login; test -e made; tool; git config user.name | grep After", "--home=one")
    run(jail, "test ! -e ~/login; test ! -e ~/.local/state/egressguard", "--home=two")
    assert (jail.log.parent / "homes/one/login").exists() and not (jail.home / "login").exists()


def test_links_left_in_a_home_do_not_move_the_next_runs_mounts_or_files(jail):
    private, other = (
        write(jail.home / "private/file", "mine").parent,
        write(jail.home / "src/other/here").parent,
    )
    run(jail, f"ln -s /oldroot{private} ~/src; ln -s {private}/file ~/.gitconfig", "--home=one")
    write(jail.home / ".gitconfig", "[user]\nname = Me\n")
    jail.work = other
    run(jail, "test -e here", "--home=one")
    assert [(path.name, path.read_text()) for path in private.iterdir()] == [("file", "mine")]


@pytest.mark.parametrize("mode", ["--overlay", "--no-overlay"])
def test_hidden_paths_cannot_be_read(jail, mode):
    for name in (".env", "deep/a/key.pem", "secrets/one", "../data/token", "shown"):
        write(jail.work / name, "classified\n")
    os.link(jail.work / ".env", jail.work / "twin")
    flags = ("--hide=.env", "--hide=**/*.pem", "--hide=secrets", "--hide=~/data/token", "--hide=typo")
    jail.open(mode, *flags, "--mount=~/data:/data")
    assert jail.output("grep -rl classified . /data") == "./shown"
    jail.sh("set +e; echo > .env; echo > deep/a/key.pem; mv deep moved; rm -r secrets")
    assert jail.finish() == 0
    jail.changes("--apply")
    assert {(jail.work / name).read_text() for name in (".env", "deep/a/key.pem", "secrets/one")} == {
        "classified\n"
    }
    assert "--hide typo matches nothing" in jail.messages


def test_a_mount_at_another_path(jail):
    for name in ("data/file", "notes", "with:colon/file"):
        write(jail.home / name, "text")
    flags = ("--mount=~/data:/srv/data", "--mount=~/notes:~/.config/notes:ro", "--mount=~/with:colon:ro")
    jail.open(*flags).output(
        "touch /srv/data/new; grep text ~/.config/notes ~/with:colon/file; test ! -e ~/data"
    )
    assert jail.successes("echo >> ~/.config/notes") == []
    assert (jail.home / "data/new").exists()


def test_a_moved_mount_keeps_the_guards_files_and_gits_protected(jail):
    state = jail.home / "shared/state"
    for name in ("HEAD", "objects/x", "refs/x", "hooks/x"):
        write(jail.home / "shared/.git" / name, "ref: refs/heads/main\n")
    script = "! touch /shared/.git/hooks/pre-commit; test -z $(ls /shared/state)"
    run(jail, script, "--mount=~/shared:/shared", f"--state={state}")
    assert not (jail.home / "shared/.git/hooks/pre-commit").exists()


def test_a_named_run_is_recorded_and_can_fail_on_a_refusal(jail):
    script = "curl -s https://unlisted.test/ || true # an-argument"
    assert jail.run(script, "--name=nightly", "--fail-on-refusal") == 1
    (event,) = jail.records(event="run")
    assert (
        event.items()
        >= {"run": "nightly", "program": "sh", "folder": str(jail.work), "exit_status": 1}.items()
    )
    assert {record["run"] for record in jail.records()} == {"nightly"}
    assert "an-argument" not in jail.log.read_text()
    assert "egressguard allow HOST[:PORT] --for 1h" in jail.messages
    assert jail.run("egressguard allow a.test", "--fail-on-refusal") == 2
    assert "this is inside the jail" in jail.messages
    assert f"this run is named {jail.records(event='run')[-1]['run']}." in jail.messages


def test_only_a_run_of_verify_itself_is_set_apart_in_the_log(jail, egressguard):
    assert jail.launch("--", "egressguard", "verify", "--metadata").finish() == 0
    assert "cloud metadata" not in egressguard("log", "--log", jail.log).stdout
    run(jail, "egressguard verify")
    assert "cloud metadata" not in egressguard("log", "--log", jail.log).stdout
    run(jail, "egressguard verify --metadata")
    assert "Attempts on cloud metadata" in egressguard("log", "--log", jail.log).stdout


def test_the_deadline_holds_for_a_command_that_ignores_it(jail):
    assert jail.run("trap '' TERM; touch kept; sleep 100", "--timeout=1s") == 124
    assert "waiting for you: 1 change" in jail.messages


def test_a_named_pipe_beside_a_path_folder_leads_nowhere(jail):
    write(jail.home / "tool/bin/tool")
    os.mkfifo(pipe := write(jail.home / "tool/share/file").with_name("pipe"))
    jail.environment["PATH"] += f":{jail.home}/tool/bin"
    reader = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    jail.open().output("test -p ~/tool/share/pipe; echo before 1<> ~/tool/share/pipe")
    with pytest.raises(BlockingIOError):
        os.read(reader, 100)
    os.close(reader)


def test_a_planted_link_to_a_python_shows_no_more_than_the_interpreter(jail):
    prod = jail.home / "miniconda3/envs/prod"
    for name in ("conda-meta/state", "lib/python3.13/site-packages/app.py", "bin/deploy", "share/keys"):
        write(prod / name, "classified")
    write(prod / "lib/python3.13/os.py")
    (jail.work / ".venv/bin").mkdir(parents=True)
    (jail.work / ".venv/bin/python").symlink_to(write(prod / "bin/python"))
    run(jail, f"test -e .venv/bin/python; if grep -r classified {prod}; then exit 1; fi")


def test_a_refusal_shows_in_the_windows_title_and_not_on_the_screen(jail):
    master, terminal = os.openpty()
    jail.environment["TERM"] = "xterm"
    script = "curl -s https://unlisted.test/; read line"
    jail.launch("--name=n", "--", "sh", "-c", script, stdin=terminal, stdout=terminal)
    os.close(terminal)
    title, seen = b"\x1b[22;0t\x1b]2;egressguard: 1 refused, last unlisted.test:443\x1b\\", b""
    while len(seen) < len(title):
        seen += os.read(master, 1000)
    assert seen == title
    os.write(master, b"\n")
    with suppress(OSError):
        while True:
            seen += os.read(master, 1000)
    os.close(master)
    assert seen.endswith(b"\x1b[23;0t")


def test_a_profile_is_saved_flags(jail):
    profile = """
        overlay: true
        env: {ONE: from the profile, TWO: from the profile}
        allow: api.test
        files: {.config/tool.toml: "quiet = true"}
    """
    write(jail.home / ".config/egressguard/profiles/mine.yaml", profile)
    write(jail.work / "profiles/mine.yaml", "allow: [planted.test]")
    jail.open("--profile=mine", "--env=TWO=line", "--allow=more.test")
    assert (
        jail.output("echo $ONE, $TWO; cat ~/.config/tool.toml; touch new")
        == "from the profile, line\nquiet = true"
    )
    assert len(jail.successes(*(f"curl -f http://{host}.test/" for host in ("api", "more", "planted")))) == 2
    assert not (jail.work / "new").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "overlay: true\ntimeuot: 1h",
            "mine.yaml:2: 'timeuot' is not a key of a profile. Did you mean `timeout`?",
        ),
        ("timeout: soon", "mine.yaml:1: 'soon' is not a duration"),
        ("presets: [antropic]", "Did you mean `anthropic`?"),
        ("profile: mine", "is read twice"),
        ("profile: claud", "Did you mean `claude`?"),
        ("files: {../.bashrc: x}", "is not in the home folder"),
        ("credentials: [{host: a.test, from_env: sk-hunter2}]", "a variable's name"),
        ("version: 2", "Write 1"),
        ("name: verify-0123abcd", "kept for runs of `egressguard verify`"),
        ("", "the profile is empty"),
    ],
)
def test_a_mistake_in_a_profile_is_named(egressguard, tmp_path, text, words):
    write(tmp_path / ".config/egressguard/profiles/mine.yaml", text)
    done = egressguard("run", "--profile", "mine", "--", "true")
    assert done.returncode == 2 and words in done.stderr and "hunter2" not in done.stderr
