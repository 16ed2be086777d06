"""What a jail would show and cover, and the runs that are refused before anything starts."""

import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from egressguard.cli.run import command
from egressguard.jail import JailError, bubblewrap, own_code, survey
from egressguard.jail.covers import Kind, in_order, strongest
from egressguard.jail.environment import without_secret_files
from egressguard.jail.guard import listener_for
from egressguard.jail.operations import STAGING, Bind, Cover, RemoveStaging, list_operations
from egressguard.jail.options import Options
from egressguard.jail.own_files import OwnFiles
from egressguard.jail.plan import make_plan
from egressguard.jail.refusals import Refusals
from egressguard.jail.toolchains import advise_mount, show_toolchains
from egressguard.jail.view import Mount, View
from egressguard.policy_file.loading import policy_from
from egressguard.workspace.files import way_to
from tests.sandbox.jail_lab import git, write


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "RUSTUP_HOME", "JAVA_HOME", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def work(home, monkeypatch):
    (home / "project").mkdir()
    monkeypatch.chdir(home / "project")
    return home / "project"


@pytest.fixture
def plan(home, work, monkeypatch):
    # The real libraries take a while to search for hard links.
    monkeypatch.setattr(own_code, "libraries", lambda: [write(home / "code/module.py").parent])

    def make(*mounts, work=work, secrets=(), **files):
        usual = {"policy": home / "policy.yaml", "log": home / "log", "state": home / "state"}
        view, options = View(work, mounts), Options(**usual | files, no_overlay=True)
        hosts = ", ".join(
            f"{{host: {each.name}.test, credential: {{from_file: {each}}}}}" for each in secrets
        )
        own = OwnFiles(options, work, policy_from(f"allow: [{hosts}]".encode(), "policy.yaml"))
        own.refuse_loose(view)
        return make_plan(view, options, own)

    return make


def program(path):
    write(path).chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def view_with_path(monkeypatch, work, *entries):
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, entries)))
    view = View(work, [])
    show_toolchains(view)
    return view


def test_the_way_to_a_file_holds_every_link_and_folder(tmp_path):
    write(tmp_path / "real/inner/file")
    link(tmp_path / "first", "second/../inner")
    link(tmp_path / "second", tmp_path / "real/inner")
    steps = way_to(tmp_path / "first/file")
    assert steps[-1] == tmp_path / "real/inner/file"
    assert {tmp_path / name for name in ("first", "second", "real", "real/inner")} <= set(steps)
    assert way_to(link(tmp_path / "loop", "loop"))[-1] == tmp_path / "loop"


@pytest.mark.parametrize(
    ("entry", "shown", "absent"),
    [
        (".cargo/bin", [".cargo/bin/rustup", ".rustup/toolchains/a"], [".cargo/credentials.toml"]),
        (".pyenv/shims", [".pyenv/shims/a", ".pyenv/versions/a", ".pyenv/libexec/a"], [".pyenv/cache/a"]),
        (".nvm/v22/bin", [".nvm/v22/bin/node", ".nvm/v22/lib/a"], [".nvm/v22/etc/npmrc"]),
        (".local/bin", [".local/bin/a", ".local/lib/a"], [".local/share/keyrings/a", ".local/state/a"]),
        ("bin", ["bin/a"], ["lib/a", "share/a", ".ssh/a"]),
        ("", [], ["a"]),
        ("..", [], ["a"]),
    ],
)
def test_a_toolchain_is_shown_without_its_neighbours(home, work, monkeypatch, entry, shown, absent):
    for name in (*shown, *absent):
        write(home / name)
    view = view_with_path(monkeypatch, work, home / entry)
    assert [name for name in (*shown, *absent) if view.visible(home / name)] == shown
    assert not any(view.writable(home / name) for name in shown)


def test_links_on_path_are_followed_to_programs_alone(home, work, monkeypatch):
    tools, share = home / ".local/bin", home / ".local/share"
    link(tools / "single", program(share / "single/versions/2.0"))
    link(tools / "pipx", program(share / "pipx/tool/bin/tool"))
    link(tools / "npm", program(share / "node_modules/tool/cli.js"))
    link(tools / "key", write(home / ".ssh/key"))
    needed = [
        share / "single/versions/2.0",
        write(share / "pipx/tool/lib/a"),
        write(share / "node_modules/b/a"),
    ]
    private = [home / ".ssh/key", write(share / "single/login.json")]
    view = view_with_path(monkeypatch, work, tools)
    assert list(filter(view.visible, needed + private)) == needed


def test_no_mount_is_advised_for_what_is_whole_nor_for_a_link_of_the_jails(home, work, monkeypatch):
    tools, share = home / ".local/bin", home / ".local/share"
    link(tools / "claude", program(share / "claude/versions/2.0"))
    link(tools / "aider", program(share / "aider/bin/aider"))
    link(tools / "alone", program(home / "alone"))
    link(home / ".cargo/bin/cargo", program(home / ".cargo/bin/rustup"))
    link(work / "planted", program(home / ".ssh/rc"))
    for name in ("claude/versions/1.0", "aider/pyvenv.cfg", "aider/receipt", "../../.cargo/credentials.toml"):
        write(share / name)
    view = view_with_path(monkeypatch, work, tools, home / ".cargo/bin", "/bin")
    for name in ("claude", "aider", "alone", "cargo", "./planted", "sh", "missing"):
        assert advise_mount(view, name) == []
    assert advise_mount(view, str(program(home / "loose")))[0].endswith(f"--mount {home}/loose:ro")


def test_links_that_the_jail_could_plant_show_nothing_but_a_python(home, work, monkeypatch):
    key, script = write(home / ".ssh/key"), program(home / "private/bin/python-deploy")
    link(work / "node_modules/.bin", key.parent)
    link(work / "tools/python", script)
    link(work / ".venv/bin/python", program(home / "pythons/3.13/bin/python3.13"))
    library = write(home / "pythons/3.13/lib/python3.13/os.py")
    view = view_with_path(monkeypatch, work, work / "node_modules/.bin", work / "tools")
    assert list(filter(view.visible, (key, script, library))) == [library]
    with pytest.raises(JailError, match="a link that the jail can rewrite"):
        View(work, [Mount(work / "node_modules/.bin", False)])


def test_a_planted_library_does_not_make_the_folder_above_a_python(home, monkeypatch):
    work = home / "src/libthing"
    write(work / "python3/os.py")
    link(work / ".venv/bin/python", program(home / "src/bin/python-deploy"))
    private = write(home / "src/plugins/private")
    assert not view_with_path(monkeypatch, work).visible(private)


def test_a_link_on_the_way_to_a_python_shows_no_more_of_it(home, work, monkeypatch):
    program(home / "conda-24/bin/python")
    needed, private = write(home / "conda-24/lib/python3.13/os.py"), write(home / "conda-24/.condarc")
    link(work / ".venv/bin/python", link(home / "conda", "conda-24") / "bin/python")
    view = view_with_path(monkeypatch, work)
    assert list(filter(view.visible, (needed, private))) == [needed]
    assert f"--symlink conda-24 {home}/conda" in " ".join(view.arguments())


def test_a_folder_of_its_own_is_covered_whole(work, plan):
    policy = write(work / "a/b/policy.yaml")
    made = plan(policy=policy, log=work / "logs/log.jsonl")
    assert {
        path: kind for path, kind in in_order(made.covers, made.view).items() if work in path.parents
    } == {
        work / "a": Kind.PINNED,
        work / "a/b": Kind.READ_ONLY,
        work / "logs": Kind.HIDDEN,
    }
    assert not [notice for notice in made.notices if str(work) in notice]


def test_a_log_that_appears_later_is_covered_after_the_mounts_and_the_plan_stays_as_it_was(home, work, plan):
    write(work / "logs/other")
    made = plan(Mount(write(home / "data/file").parent, False, Path("/data")), log=work / "logs/log")
    covers, rotated = dict(made.covers), write(work / "logs/log.20270101T000000Z.gz")
    operations = list_operations(made)
    expected = [
        Bind(Path("/data"), Path(STAGING, "0")),
        RemoveStaging(),
        Cover(rotated, Kind.HIDDEN, may_be_absent=True),
    ]
    assert [each for each in operations if each in expected] == expected
    assert made.covers == covers and rotated not in covers


def test_a_setting_that_holds_a_secret_of_the_policy_is_not_copied_into_the_home_folder(home, plan):
    write(home / ".npmrc", "registry=https://mirror.test/the-real-key/")
    made = plan()
    assert b"the-real-key" in made.home_files[".npmrc"]
    made = without_secret_files(made, {"the-real-key"})
    assert ".npmrc" not in made.home_files
    assert made.notices[-1] == f"{home}/.npmrc holds a secret of the policy, so the jail gets no copy."


def test_a_secret_that_the_jail_would_see_needs_a_folder_of_its_own(work, plan):
    assert strongest(plan(secrets=[write(work / "src/key")]).covers, work / "src") is Kind.HIDDEN
    write(work / "src/main.py")
    with pytest.raises(JailError, match="Move it to a folder that holds nothing else"):
        plan(secrets=[work / "src/key"])


def test_with_the_home_folder_exposed_the_defaults_are_made_and_covered(home, plan):
    covers = plan(
        work=home, log=home / ".local/state/egressguard/log", policy=home / ".config/egressguard/policy.yaml"
    ).covers
    assert strongest(covers, home / ".config/egressguard/policy.yaml") is Kind.READ_ONLY
    assert strongest(covers, home / ".local/state/egressguard/ca-key.pem") is Kind.HIDDEN


def test_a_read_only_mount_in_the_working_directory_stays_in_place(work, plan):
    covers = plan(Mount(write(work / "a/file"), False)).covers
    assert (covers[work / "a"], covers[work / "a/file"]) == (Kind.PINNED, Kind.READ_ONLY)


def test_what_cannot_be_covered_is_refused(home, work, plan):
    with pytest.raises(JailError, match="must be hidden"):
        plan(state=work)
    with pytest.raises(JailError, match="must be read-only"):
        plan(work=write(home / "code/inner/file").parent)
    with pytest.raises(JailError, match="cannot be shared"):
        plan(Mount(write(home / "state/ca-key.pem"), False))
    with pytest.raises(JailError, match="lies directly in a folder that is shared"):
        plan(policy=work / "policy.yaml")


def test_many_hard_links_to_the_guards_code_are_covered_by_folder(home, work, plan):
    packages = work / ".venv/lib/site-packages"
    (packages / "shared").mkdir(parents=True)
    for number in range(101):
        os.link(write(home / f"code/{number}.py"), packages / f"shared/{number}.py")
    os.link(home / "code/0.py", packages / "single.py")
    made = plan()
    covers = in_order(made.covers, made.view)
    assert [path for path in covers if work in path.parents] == [packages / "shared", packages / "single.py"]


def test_a_search_that_is_cut_short_says_so(work, plan, monkeypatch):
    monkeypatch.setattr(survey, "MOST_ENTRIES", 1)
    write(work / "a/b")
    assert any("were searched" in notice for notice in plan().notices)


def test_no_flood_of_files_hides_the_top_repository(work, plan, monkeypatch):
    monkeypatch.setattr(survey, "MOST_ENTRIES", 0)
    git(work, "init", "-q")
    assert strongest(plan().covers, work / ".git") is Kind.READ_ONLY


def test_each_git_folder_is_read_only_unless_a_mount_names_it(work, plan):
    for arguments in (["."], ["nested"], ["--bare", "bare.git"]):
        git(work, "init", "-q", *arguments)
    folders = [work / name for name in (".git", "nested/.git", "bare.git")]
    assert [strongest(plan().covers, folder) for folder in folders] == [Kind.READ_ONLY] * 3
    covers = plan(Mount(work / ".git", True)).covers
    assert [strongest(covers, folder) for folder in folders] == [Kind.PINNED, Kind.READ_ONLY, Kind.READ_ONLY]


def test_the_summary_is_bounded_and_shows_a_clients_text_as_text(tmp_path):
    refusals = Refusals(tmp_path / "log", "mine", "name")
    line = '{"peer":"unix:mine","run":"name","decision":"deny","reason":"invalid_request","host":null,'
    line += '"port":null,"asked":"\\u001b[2J%d"}\n'
    write(tmp_path / "log", "torn unix:mine\n" + "".join(line % number for number in range(3000)))
    (summary,) = refusals.summary("allow", "learn")
    assert "\\x1b[2J0" in summary
    assert "\x1b" not in summary
    assert "2,980  more" in summary


def test_the_summary_offers_learn_with_the_runs_own_policy_and_log(home, tmp_path):
    options = Options(policy=Path("/ci/policy.yaml"), log=tmp_path / "log")
    refusals = Refusals(options.log, "mine", "name")
    line = '{"peer":"unix:mine","run":"name","decision":"deny","reason":"host_not_allowed",'
    write(options.log, line + '"host":"no.test","port":443,"rule":null}\n')
    *_, advice = refusals.summary(options.allow_command(), options.learn_command())
    assert advice.endswith(f"egressguard learn --policy /ci/policy.yaml --log {options.log} --run name")
    assert Options().learn_command() == "egressguard learn"


def test_apparmor_is_named_where_it_stops_bubblewrap(tmp_path):
    write(tmp_path / "kernel/apparmor_restrict_unprivileged_userns", "0\n")
    assert "AppArmor" not in bubblewrap.fix(Path("/opt/bwrap"), tmp_path)
    write(tmp_path / "kernel/apparmor_restrict_unprivileged_userns", "1\n")
    assert "profile bwrap /opt/bwrap flags=(unconfined)" in bubblewrap.fix(Path("/opt/bwrap"), tmp_path)


def test_a_program_that_a_jail_elsewhere_left_on_path_is_not_run(home, work, monkeypatch):
    planted = program(home / "other/.venv/bin/sh")
    assert view_with_path(monkeypatch, work, planted.parent).program("sh") != planted


def test_a_missing_bubblewrap_is_named(work, monkeypatch):
    monkeypatch.setattr(View, "program", lambda *_: None)
    with pytest.raises(JailError, match="install bubblewrap"):
        bubblewrap.find(View(work, []))


@pytest.fixture
def refused(work, capfd):
    def invoke(*flags):
        result = CliRunner().invoke(command, [*flags, "--", "touch", "ran"], catch_exceptions=False)
        assert not Path("ran").exists()
        return result.exit_code, result.stderr + capfd.readouterr().err

    return invoke


def test_another_system_is_told_what_to_use(refused, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert refused() == (
        125,
        "egressguard: the jail needs Linux. Elsewhere, use the Docker set-up or a Linux virtual machine.\n",
    )


@pytest.mark.parametrize("place", ["~", "~/..", "/"])
def test_the_home_folder_and_those_above_it_need_a_flag(refused, monkeypatch, place):
    monkeypatch.chdir(os.path.expanduser(place))
    status, message = refused()
    assert status == 125
    assert "--expose-home" in message


@pytest.mark.parametrize(
    ("policy", "flags", "status", "words"),
    [
        ("allow: ['*']", [], 2, "policy.yaml:1"),
        (
            "allow: [{host: a.test, credential: {from_env: UNSET_KEY}}]",
            [],
            2,
            "UNSET_KEY is empty or not set",
        ),
        ("clients: {ci: {from: ['listener:ci']}}", [], 2, "Choose with --client: ci"),
        ("allow: []", ["--client", "ci"], 2, "no client 'ci'"),
        ("allow: []", ["--allow", "*"], 2, "--allow"),
        ("allow: []", ["--log", "-"], 2, "standard output belongs to the command"),
        ("allow: []", ["--mount", "missing:ro"], 2, "there is nothing at 'missing'"),
        ("allow: []", ["--mount", "/proc"], 125, "cannot be shared"),
        ("allow: []", ["--env", "a b"], 2, "not a variable's name"),
        ("allow: []", ["--limit", "nothing=1"], 2, "--limit"),
    ],
)
def test_bad_input_is_explained(home, refused, policy, flags, status, words):
    write(home / ".config/egressguard/policy.yaml", policy)
    got, message = refused(*flags)
    assert got == status
    assert words in message


def test_without_a_default_a_jail_is_the_client_with_the_listener_run():
    policy = policy_from(b'clients: {lan: {from: [10.0.0.0/8, "listener:run"]}}', "policy.yaml")
    assert listener_for(policy, None) == "run"


def test_the_guards_code_is_listed_only_if_a_file_may_be_a_link_to_it(home, work, plan, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    write(work / "plain.py")
    plan()
    assert str(home / "code") not in listed
    monkeypatch.setattr(survey, "_in_one_mount", lambda _: False)
    plan()
    assert str(home / "code") in listed


def test_folders_with_a_mount_between_or_below_them_are_told_apart(home, work):
    assert survey._in_one_mount([home, work])
    assert not survey._in_one_mount([Path("/")])
    assert not survey._in_one_mount([work, Path("/proc/1")])


def test_a_folder_that_is_empty_at_its_own_path_is_searched_if_it_is_shared_at_another(home, plan):
    git(home, "init", "-q", "other")
    elsewhere = {
        name: home.parent.parent / f"{home.parent.name}-{name}" for name in ("policy", "log", "state")
    }
    made = plan(Mount(home.parent, True, Path("/data")), **elsewhere)
    assert in_order(made.covers, made.view)[Path("/data/home/other/.git")] is Kind.READ_ONLY
