"""Real pnpm and Git LFS work in the jail as they do outside."""

import hashlib
import json

import pytest

from tests.clients.test_captured import installed
from tests.lab.git_server import GitServer
from tests.lab.programs import need
from tests.lab.registries import NpmRegistry
from tests.sandbox.jail_lab import Jail, git, write

LARGE = b"a large file\n"


@pytest.mark.parametrize("on_path", [False, True], ids=["usual", "PNPM_HOME"])
def test_pnpm_adds_to_what_was_installed_outside(lab, tmp_path, on_path):
    need("node")
    registry = NpmRegistry(lab)

    def in_npms_spelling(handler):
        handler.path = handler.path.lower()
        lab.origin.routes[handler.path](handler)

    lab.origin.routes["/@lab%2Fdemo"] = in_npms_spelling
    with Jail(tmp_path, "user") as jail:
        jail.environment["PATH"] = f"{installed('pnpm/bin')}:/usr/bin:/bin"
        if on_path:
            jail.environment["PNPM_HOME"] = str(jail.home / "pnpm")
            jail.environment["PATH"] += f":{jail.home}/pnpm"
        write(jail.home / ".npmrc", f"registry={registry.url}\n")
        write(jail.work / ".gitignore", "node_modules\n")
        write(jail.work / ".npmrc", "update-notifier=false\n")
        write(jail.work / "local/package.json", '{"name": "local", "version": "1.0.0"}')
        write(jail.work / "package.json", '{"dependencies": {"local": "file:local"}}')
        git(jail.work, "init", "-q")
        jail.outside("pnpm install --offline")
        jail.open(
            "--allow", registry.host, "--upstream-ca", write(tmp_path / "roots", lab.pki.file.read_text())
        )
        jail.output(f"pnpm add {registry.package}; node -e 'require(\"{registry.package}\")'")
        assert jail.output("test -d node_modules/local; find . -name .pnpm-store") == ""


def test_github_strict_lets_large_files_be_checked_out_and_not_pushed(lab, tmp_path):
    server, oid = GitServer(lab, tmp_path / "server", host="github.com"), hashlib.sha256(LARGE).hexdigest()
    url = server.create("acme/app")
    server.commit("acme/app", ".gitattributes", "*.bin filter=lfs -text\n")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(LARGE)}\n"
    server.commit("acme/app", "large.bin", pointer)

    def batch(handler):
        asked = json.loads(b"".join(handler.body()))
        actions = {
            "download": {"href": "https://github-cloud.githubusercontent.com/large"},
            "upload": {"href": "https://github-cloud.s3.amazonaws.com/large"},
        }
        objects = [each | {"actions": actions} for each in asked["objects"]]
        headers = {"Content-Type": "application/vnd.git-lfs+json"}
        handler.reply(json.dumps({"objects": objects}).encode(), headers=headers)

    lab.origin.routes["/acme/app.git/info/lfs/objects/batch"] = batch
    lab.origin.routes["/large"] = lambda handler: handler.reply(LARGE)
    with Jail(tmp_path / "jail", "user") as jail:
        jail.environment["PATH"] = f"{installed('git/bin')}:/usr/bin:/bin"
        roots = write(jail.folder / "roots", lab.pki.file.read_text())
        jail.open("--preset", "github-strict", "--upstream-ca", roots)
        cloned = jail.output(f"git lfs install >/dev/null; git clone -q {url} app; cat app/large.bin")
        assert cloned == LARGE.decode().strip()
        push = f"git -C app -c lfs.transfer.maxretries=1 lfs push --object-id origin {oid}"
        assert jail.sh(push).returncode != 0
        assert jail.records(host="github-cloud.s3.amazonaws.com", decision="deny")
