"""`egressguard login`, and whose sign-ins a jail may use. The agent is a short script."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import http2, wire
from tests.lab.programs import need
from tests.lab.sign_in import CODE, REAL, SignInServer
from tests.sandbox.jail_lab import Jail, write

FORM = f"client_id=tool&grant_type=authorization_code&code={CODE.partition('#')[0]}"
REFRESH = "grant_type=refresh_token&refresh_token=$(grep -o 'egressguard-[0-9a-f]*-refresh_token' ~/tokens)"
SIGN_IN = f"curl -sSfd '{FORM}' -o ~/tokens https://auth.test/oauth/token"
PROFILE = f"""
project-home: tool
overlay: false
allow: [auth.test, api.test]
logins:
  lab:
    token_url: https://auth.test/oauth/token
    revoke_url: https://auth.test/oauth/revoke
    hosts: [api.test, auth.test]
deny:
  - {{host: api.test, paths: [/api/oauth/claude_cli/create_api_key]}}
sign_in:
  command: [sh, -c, "test -z \\"$(ls -A)\\" && {SIGN_IN}"]
  file: tokens
"""
ASK_IN_HTTP2 = """
import os, socket, ssl, sys, h2.connection, h2.events
context = ssl.create_default_context()
context.set_alpn_protocols(["h2"])
sock = context.wrap_socket(socket.create_connection(("h2.test", 9443)), server_hostname="h2.test")
peer = h2.connection.H2Connection()
peer.initiate_connection()
head = {":method": "POST", ":scheme": "https", ":authority": "h2.test:9443", ":path": "/oauth/token"}
peer.send_headers(1, [*head.items(), ("content-type", "application/x-www-form-urlencoded")])
peer.send_data(1, sys.argv[1].encode(), end_stream=True)
sock.sendall(peer.data_to_send())
while data := sock.recv(65536):
    for event in peer.receive_data(data):
        if isinstance(event, h2.events.DataReceived):
            os.write(1, event.data)
        elif isinstance(event, h2.events.StreamEnded):
            sys.exit()
"""


def whoami(file="~/tokens", path="/whoami"):
    token = f"$(grep -o 'egressguard-[0-9a-f]*-access_token' {file})"
    return f'curl -sS -H "Authorization: Bearer {token}" https://api.test{path}'


class User:
    def __init__(self, lab, folder):
        need("curl")
        self.jail = Jail(folder, "user")
        self.jail.environment["EGRESSGUARD_UPSTREAM_CA"] = str(
            write(folder / "roots", lab.pki.file.read_text())
        )
        self.profile = write(self.jail.home / ".config/egressguard/profiles/tool.yaml", PROFILE)
        self.server = SignInServer(lab.origin)

    def egressguard(self, action, *arguments, project="project"):
        write(self.jail.home / project / "file")
        self.jail.give_to_user(self.jail.folder)
        options = {"cwd": self.jail.home / project, "env": self.jail.environment, "input": ""}
        return subprocess.run(
            self.jail.command(*arguments, action=action), capture_output=True, text=True, **options
        )

    def run(self, script, project="project"):
        done = self.egressguard("run", "--profile=tool", "--", "sh", "-ec", script, project=project)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def stored(self):
        return json.loads(self.egressguard("login", "--list", "--json").stdout)


@pytest.fixture
def user(lab, tmp_path):
    return User(lab, tmp_path)


def test_a_profiles_sign_in_serves_every_project_and_a_homes_own_only_that_home(user):
    assert user.egressguard("login", "tool").returncode == 0
    said = user.run(f"{whoami()}; {SIGN_IN}; {whoami()}; cp ~/tokens taken")
    assert said == '{"session": 0}{"session": 1}'
    write(user.jail.home / "second/taken", (user.jail.work / "taken").read_text())
    # The second project's agent rewrites its file, as real ones do at each refresh.
    lasting_key = whoami(path="/api/oauth/claude_cli/create_api_key")
    said = user.run(f"{whoami()}; {whoami('taken')}; {lasting_key}; echo >> ~/tokens", "second")
    assert said.startswith('{"session": 0}{"type": "error"') and "path_not_allowed" in said

    assert user.egressguard("login", "--remove", "tool").returncode == 0
    assert user.egressguard("login", "tool").returncode == 0
    assert [user.run(whoami(), each) for each in ("project", "second")] == [
        '{"session": 1}',
        '{"session": 2}',
    ]

    own, shared = user.stored()
    assert (own["owner"].startswith("home tool@project-"), shared["owner"]) == (True, "profile tool")
    assert user.egressguard("login", "--remove", own["id"]).returncode == 0
    assert user.stored() == [shared]
    holders = subprocess.run(["grep", "-rl", REAL, user.jail.home], capture_output=True, text=True).stdout
    assert [path.split("/")[-3] for path in holders.split()] == ["logins"]


def test_two_jails_that_refresh_at_the_same_moment_both_keep_working(user):
    user.egressguard("login", "tool")
    user.server.expire()
    both_sent = threading.Event()
    user.server.before_refresh = both_sent.wait
    # The other jail's refresh may end a token that is in use. A real client then tries again too.
    script = f'curl -sSfd "{REFRESH}" -o /dev/null https://auth.test/oauth/token'
    script += f"; {whoami()} -f --retry 5 --retry-all-errors"
    with ThreadPoolExecutor() as pool:
        said = [pool.submit(user.run, script, project) for project in ("project", "second")]
        try:
            wire.wait_for(lambda: len(user.jail.records(event="decision", path="/oauth/token")) == 3, 90)
        finally:
            both_sent.set()
    assert [each.result() for each in said] == ['{"session": 0}'] * 2
    assert user.server.events == ["sign-in", "refresh", "refresh"]


def test_a_project_can_end_its_own_sign_in_and_not_the_one_that_all_share(user):
    user.egressguard("login", "tool")
    revoke = "curl -sS https://auth.test/oauth/revoke"
    in_body = f"{revoke} -d token=$(grep -o 'egressguard-[0-9a-f]*-refresh_token' ~/tokens)"
    in_header = whoami(path="/oauth/revoke").replace("api.test", "auth.test")
    respelled = in_header.replace("/oauth/revoke", "/oauth/revoke/")
    said = user.run(f"{in_body}; {in_header}; {respelled}; {whoami()}; {SIGN_IN}; {in_body}")
    assert [each.ended for each in user.server.sessions] == [False, True]
    (shared,) = user.stored()
    assert said.count(f"`egressguard login --remove {shared['id']}`") == 3 and '{"session": 0}' in said


def test_a_project_has_no_say_in_the_refresh_of_the_sign_in_that_all_share(user, lab):
    user.egressguard("login", "tool")
    # These would narrow the tokens, bind them to the project's key, or make the answer unreadable.
    headers = "-H 'DPoP: proof' -H 'Accept: application/xml' -H 'X-HTTP-Method-Override: DELETE' -A tool"
    fields = f"{REFRESH}&client_id=other&client_secret=known&scope=nothing&resource=elsewhere&action=revoke"
    refresh = f'curl -sSfd "{fields}" {headers} -o /dev/null https://auth.test/oauth/token'
    user.run(f"{refresh}; {SIGN_IN}; {refresh}")
    _, shared, _, own = user.server.asked
    assert shared.pop("refresh_token").startswith(REAL)
    assert shared == {"grant_type": "refresh_token", "client_id": "tool", "client_secret": "known"}
    sent = {name.lower() for name in lab.origin.requests[1].headers}
    assert sent == {"host", "user-agent", "content-type", "content-length", "accept-encoding"}
    assert (own["scope"], lab.origin.requests[3].headers["DPoP"]) == ("nothing", "proof")


def test_the_sign_in_that_all_share_is_not_refreshed_over_http2(user, lab):
    """There, the project could lose the rotated token by leaving before the answer."""

    def issue(peer, number):
        peer.h2.send_headers(number, [(":status", "200")])
        peer.h2.send_data(number, json.dumps({"refresh_token": REAL}).encode(), end_stream=True)

    origin = http2.Origin(lab, "h2.test", 9443)
    origin.routes["/oauth/token"] = issue
    # It offers nothing but HTTP/2, which curl cannot be made to do.
    ask = f"{sys.executable} ~/ask.py"
    profile = PROFILE.replace(SIGN_IN, f"{ask} '{FORM}' > ~/tokens").replace("auth.test", "h2.test:9443")
    write(user.profile, f"{profile}files: {json.dumps({'ask.py': ASK_IN_HTTP2})}")
    done = user.egressguard("login", "tool")
    assert done.returncode == 0, done.stderr
    assert "only in HTTP/1" in user.run(f'{ask} "{REFRESH}"')
    assert len(origin.requests) == 1


def test_a_new_sign_in_reaches_a_project_whose_agent_has_emptied_its_file(user):
    """Claude Code does that when a refresh is refused."""
    user.egressguard("login", "tool")
    user.run("echo signed-out > ~/tokens")
    assert user.run("cat ~/tokens") == "signed-out\n"
    user.egressguard("login", "tool")
    assert user.run(f"{whoami()}; cat ~/tokens.old") == '{"session": 1}signed-out\n'


def test_a_file_that_a_project_wrote_before_any_shared_sign_in_stays(user):
    user.run("echo pasted-key > ~/tokens")
    user.egressguard("login", "tool")
    assert user.run("cat ~/tokens") == "pasted-key\n"


def test_each_of_two_profiles_gets_its_own_sign_in(user):
    second = PROFILE.replace("~/tokens", "~/more").replace("file: tokens", "file: more")
    write(user.profile.with_name("second.yaml"), second)
    for name in ("tool", "second"):
        user.egressguard("login", name)
    script = f"{whoami()}; {whoami('~/more')}"
    done = user.egressguard("run", "--profile=tool", "--profile=second", "--", "sh", "-c", script)
    assert done.stdout == '{"session": 0}{"session": 1}'


def test_the_advice_about_ending_a_sign_in_works_as_printed(user):
    state = f"--state={user.jail.home / 'my state'}"
    user.egressguard("login", state, "tool")
    revoke = whoami(path="/oauth/revoke").replace("api.test", "auth.test")
    said = user.egressguard("run", state, "--profile=tool", "--", "sh", "-c", revoke).stdout
    assert user.jail.outside(said.split("`")[1]).startswith("Removed")
    assert user.egressguard("login", state, "--list", "--json").stdout == "[]\n"


def test_a_sign_in_is_removed_from_the_state_folder_that_its_profile_names(user):
    write(user.profile, f"{PROFILE}state: ~/elsewhere")
    user.egressguard("login", "tool")
    (file,) = user.jail.home.glob("elsewhere/logins/*/*.json")
    assert (user.egressguard("login", "--remove", "tool").returncode, file.exists()) == (0, False)


def test_the_advice_about_a_damaged_sign_in_works_as_printed(user):
    state = user.jail.home / "my state"
    user.egressguard("login", f"--state={state}", "tool")
    (copy,) = state.glob("logins/*/for-each-home")
    copy.write_text("{")
    run = ("run", f"--state={state}", "--profile=tool", "--", "sh", "-ec", whoami())
    user.jail.outside(user.egressguard(*run).stderr.split("`")[1])
    assert user.egressguard(*run).stdout == '{"session": 1}'


def test_no_mount_shows_the_stored_tokens(user):
    user.egressguard("login", "tool")
    state = user.jail.log.parent
    (file,) = state.glob("logins/*/*.json")
    for mount in (state.parent, state, state / "logins", file.parent, file):
        done = user.egressguard("run", f"--mount={mount}", "--", "cat", str(file))
        assert done.returncode != 0 and REAL not in done.stdout, mount


def test_a_sign_in_goes_with_a_home_that_does_not_last(user):
    write(user.profile, PROFILE.replace("project-home: tool", ""))
    assert user.run(f"{SIGN_IN}; {whoami()}") == '{"session": 0}'
    assert user.stored() == []


def test_a_file_without_a_stand_in_is_not_handed_to_every_project(user):
    write(user.profile, PROFILE.replace(SIGN_IN, "echo pasted-key > ~/tokens"))
    done = user.egressguard("login", "tool")
    assert (done.returncode, "you are not signed in" in done.stderr) == (1, True)
    assert list((user.jail.log.parent / "homes").iterdir()) == []
    assert "has no `sign_in`" in user.egressguard("login", "aider").stderr


def test_a_jail_gets_placeholders_for_aws_and_neither_the_keys_nor_their_file(user, lab):
    policy = "allow: [{host: storage.test, credential: {aws_sigv4: {service: s3, region: eu-west-1}}}]"
    write(user.jail.home / ".config/egressguard/policy.yaml", policy)
    file = write(user.jail.work / "keys", f"[unused]\naws_secret_access_key={REAL}-in-a-file\n")
    user.jail.environment |= {"AWS_ACCESS_KEY_ID": "LAB", "AWS_SECRET_ACCESS_KEY": REAL}
    user.jail.environment["AWS_SHARED_CREDENTIALS_FILE"] = str(file)
    script = "env; cat *; curl -sSf https://storage.test/"
    done = user.egressguard("run", "--env=AWS_SECRET_ACCESS_KEY", "--", "sh", "-c", script)
    assert "AWS_ACCESS_KEY_ID=egressguard-placeholder" in done.stdout and REAL not in done.stdout
    assert lab.origin.requests[0].headers["Authorization"].startswith("AWS4-HMAC-SHA256 Credential=LAB/")
