"""What `run --image` does to the user's files, whatever the image holds and however the run ends."""

import json
import os
import shutil
import socket

import pytest

from tests.docker.engine import docker, run
from tests.docker.runs import Runs
from tests.lab.programs import need
from tests.sandbox.jail_lab import write
from tests.sandbox.jail_user import USER

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]


@pytest.fixture
def runs(tmp_path, engine, outside):
    with Runs(tmp_path, engine, outside) as runs:
        yield runs


@pytest.fixture
def image(engine, tmp_path_factory):
    """Makes an image of one static program, with these instructions, files and links."""

    def make(*changes, files=(), links=()):
        root = tmp_path_factory.mktemp("root")
        write(root / "etc/passwd", "agent:x:1500:1600::/home/agent:/bin/sh\n")
        (root / "bin").mkdir()
        shutil.copy(need("busybox"), root / "bin/sh")
        for path, text in dict(files).items():
            write(root / str(path).lstrip("/"), text)
        for path, target in links:
            (link := root / str(path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        run("tar", "-C", root, "--mode=a+rX", "-cf", f"{root}.tar", ".")
        flags = [f"--change={each}" for each in (f"LABEL {engine.label}", *changes)]
        docker("import", *flags, f"{root}.tar", tag := f"{engine.name}:{root.name}")
        return f"--image={tag}"

    return make


def test_a_write_beside_the_project_fails_and_the_images_own_files_stay(runs, image):
    runs.work = write(runs.home / "src/team/project/file").parent
    theirs = write(runs.home / "src/data/file")
    script = f"! mkdir ../other && ! touch ../../other && touch new && cat {theirs}"
    assert runs.run(script, image(), f"--mount={theirs.parent}:ro") == 0, runs.messages

    tool = runs.home / "src/tool"
    script = f"! mkdir ../other && touch newer && cat {tool}"
    assert runs.run(script, image("USER agent", files={tool: "the image's"})) == 0, runs.messages


def test_one_static_program_is_enough(runs, image):
    """The image has no loader, no library and no entry for root, whose home folder is then `/`."""
    write(runs.home / ".gitconfig", "[user]\nname = Ada\n")
    script = """
        wget -q -O - http://allowed.lab.test/ | grep hello
        wget -q -O - -Y off http://allowed.lab.test/ | grep hello
        wget -q http://unlisted.lab.test/ && exit 1
        egressguard why | grep unlisted.lab.test
        grep Ada ~/.gitconfig
    """
    assert runs.run(script, image(), "--allow=allowed.lab.test") == 0, runs.messages


def test_the_images_own_settings_stay_beside_ours(runs, image):
    write(runs.home / ".gitconfig", "[user]\nname = Ada\n")
    write(runs.home / ".config/git/ignore", "*.log\n")
    files = {"/home/agent/.gitconfig": "[pull]\nrebase", "/opt/settings/tool": "the image's\n"}
    links = [("/home/agent/.config", "/opt/settings")]
    runs.open(image("USER agent", "ENV JAVA_TOOL_OPTIONS=-Xmx1g", files=files, links=links))
    assert runs.output("cat ~/.gitconfig").split() == ["[pull]", "rebase", "[user]", "name", "=", '"Ada"']
    assert runs.output("cat ~/.config/tool ~/.config/git/ignore") == "the image's\n*.log"
    options = runs.output("echo $JAVA_TOOL_OPTIONS")
    assert options.startswith("-Xmx1g ") and "trustStore=" in options


@pytest.mark.parametrize(("user", "closed"), [("0", "deep"), ("77", "deep/secret")])
def test_an_images_user_reads_no_more_of_a_mount_than_you_can(runs, image, user, closed):
    data = write(runs.folder / "data/deep/secret", "another user's").parents[1]
    os.chown(data / closed, 77, 77)
    (data / closed).chmod(0o700)
    runs.open(image(f"USER {user}"), f"--mount={data}:/data:ro")
    assert "Permission denied" in runs.sh("cat /data/deep/secret").stdout
    assert f"you cannot read {data / closed}, so the command runs as you" in runs.messages


def test_no_socket_or_pipe_in_an_included_folder_leads_outside(runs, image):
    write(runs.work / ".gitignore", "data\n")
    data = write(runs.work / "data/file").parent
    os.mkfifo(data / "pipe")
    # As a database in another container would, this listens outside the network namespace of `run`.
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"/proc/self/fd/{(folder := os.open(data, os.O_PATH))}/socket")
        os.close(folder)
        server.listen()
        runs.open(image(), "--include=data")
        assert runs.output("id -u; find data ! -type f").split() == ["0", "data"]


def test_a_volume_of_the_image_swallows_no_work(runs, image):
    write(runs.work / "out/file")
    assert runs.run("echo work > out/new", image(f"VOLUME {runs.work}/out")) == 125
    assert f"VOLUME at {runs.work}/out" in runs.messages


def test_a_link_in_the_image_moves_no_cover(runs, image):
    """The link leads through the workspace's place, so it means something else once that is mounted."""
    data = write(runs.home / "data/a/b/c/key", "the secret").parents[2]
    links = [(runs.folder / "shared", runs.work / "link"), (runs.work / "link", "/etc")]
    script = "cat /etc/b/c/key >&2"
    place = f"--mount={data}:{runs.folder}/shared:ro"
    assert runs.run(script, image(links=links), place, f"--hide={data}/b/c/key") == 125, runs.messages
    assert f"link at {runs.folder}/shared" in runs.messages


def test_runs_that_share_a_home_do_not_take_it_from_each_other(runs, image):
    flags = (image("USER agent"), "--home=shared")
    runs.open(*flags)
    runs.output("echo first > ~/notes; chmod 600 ~/notes")
    first = runs.process
    assert runs.run("echo second >> ~/notes", *flags) == 0, runs.messages
    assert runs.run("echo jail >> ~/notes", "--home=shared") == 0, runs.messages
    runs.process = first
    assert runs.output("echo again >> ~/notes; cat ~/notes").split() == ["first", "second", "jail", "again"]


def test_the_work_of_a_killed_run_can_be_applied_at_once(runs, image):
    runs.open(image("USER agent"))
    for script in ("umask 077; echo > private", "mkdir -m 700 closed; echo work > closed/new"):
        runs.output(script)
        assert "try again when the run has ended" in runs.changes().stderr
    runs.process.kill()
    runs.process.wait()
    applied = runs.changes("--apply")
    assert applied.returncode == 0, applied.stderr
    assert (runs.work / "closed/new").read_text() == "work\n"


def test_cleaning_up_after_a_crash_touches_nothing_of_anyone_elses(runs, engine):
    """A Sandbox's folder lies in /tmp. Once it has gone, another user can put anything in its place."""
    state, theirs = runs.log.parent, runs.folder / "theirs"
    unrelated = write(state / "container-notes/file")
    write(theirs / "real/file")
    (theirs / "link").symlink_to(theirs / "real")
    run("chown", "-hR", "77:77", theirs)
    record = {"version": 1, "relay_image": engine.base, "lent": [f"{theirs}/link", f"{theirs}/real"]}
    abandoned = write(state / f"container-{os.urandom(7).hex()}/record.json", json.dumps(record))
    assert runs.run("true") == 0, runs.messages
    assert not abandoned.exists()
    assert ((theirs / "real/file").stat().st_uid, unrelated.exists()) == (77, True)
    assert unrelated.stat().st_uid == USER
