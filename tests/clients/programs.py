"""Real clients. Each fetches something from a host in the lab, with no proxy or trust setting of its own."""

import json
import os
import sys
from pathlib import Path

from tests.lab import registries
from tests.lab.git_server import GitServer
from tests.lab.guard import clean_environment
from tests.lab.lab import HELLO
from tests.lab.programs import egressguard, need, run

_PYTHON = """
import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from 3.13 on.
print(urllib.request.urlopen(sys.argv[1], context=context).read().decode())
"""
# Before 22.21, Node reads no proxy variable, so a program has to open the tunnel itself.
_NODE = """
const [url, proxy] = [process.argv[1], process.env.HTTPS_PROXY].map((text) => new URL(text));
require("http")
  .request({host: proxy.hostname, port: proxy.port, method: "CONNECT", path: `${url.host}:443`})
  .on("connect", (reply, socket) => {
    if (reply.statusCode !== 200) throw new Error(reply.statusMessage);
    const createConnection = () => require("tls").connect({socket, servername: url.host});
    require("https").get(url, {createConnection, defaultPort: 443}, (body) => body.pipe(process.stdout));
  })
  .end();
"""
JAVA_SOURCE = """
public class Fetch {
    public static void main(String[] urls) throws Exception {
        java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
    }
}
"""


def printed_variables(home, *arguments, **options):
    printed = egressguard(home, "env", "--json", *arguments, **options)
    assert (printed.returncode, printed.stderr) == (0, "")
    return json.loads(printed.stdout)


def variables_for(guard, proxy=None):
    """All that `egressguard env` prints for this guard."""
    return printed_variables(guard.folder, "--proxy", proxy or guard.url, "--trust", guard.bundle.parent)


class Clients:
    """Each client's method returns its finished process, and asserts that a success brought the content."""

    def __init__(self, lab, folder, variables, java_classes=None):
        self.lab = lab
        self.folder = folder
        self.environment = clean_environment(folder, GIT_CONFIG_NOSYSTEM=1, **variables)
        # A command that every client is run under.
        self.wrapper = ()
        self._java_classes = java_classes

    def run(self, program, *arguments, **more):
        environment = self.environment | {name: str(value) for name, value in more.items()}
        return run(*self.wrapper, need(program), *arguments, env=environment, cwd=self.folder)

    def _greeted(self, *command):
        done = self.run(*command)
        assert done.returncode or HELLO.decode() in done.stdout
        return done

    def _left(self, done, path, text):
        assert done.returncode or text in (self.folder / path).read_text()
        return done

    def curl(self, host):
        return self._greeted("curl", "--silent", "--show-error", "--include", f"https://{host}/")

    def wget(self, host):
        return self._greeted("wget", "--no-verbose", "--tries=1", "-O-", f"https://{host}/")

    def python(self, host):
        return self._greeted(sys.executable, "-c", _PYTHON, f"https://{host}/")

    def node(self, host):
        return self._greeted("node", "-e", _NODE, f"https://{host}/")

    def java(self, host):
        quick_start = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
        return self._greeted("java", *quick_start, "-cp", self._java_classes(), "Fetch", f"https://{host}/")

    def git(self, host):
        url = GitServer(self.lab, self.folder / "server", host=host).create("acme/widget")
        return self._left(self.run("git", "clone", url), "widget/README", "This is acme/widget.")

    def pip(self, host):
        index = registries.PipIndex(self.lab, host, f"files.{host}")
        done = self.run(
            *(sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--retries=1"),
            *("--no-compile", "--target=site", "--index-url", index.url, index.package),
            PIP_CONFIG_FILE=os.devnull,
        )
        return self._left(done, "site/lab_demo.py", registries.GREETING)

    def uv(self, host):
        index = registries.PipIndex(self.lab, host, f"files.{host}")
        done = self.run(
            *("uv", "--no-config", "pip", "install", "--python", sys.executable),
            *("--target=site", "--default-index", index.url, index.package),
            UV_HTTP_RETRIES=0,
        )
        return self._left(done, "site/lab_demo.py", registries.GREETING)

    def npm(self, host):
        registry = registries.NpmRegistry(self.lab, host)
        (self.folder / "package.json").write_text("{}")
        done = self.run(
            *("npm", "install", "--globalconfig", os.devnull, "--no-update-notifier", "--fetch-retries=0"),
            *("--registry", registry.url, registry.package),
        )
        return self._left(done, "node_modules/@lab/demo/index.js", registries.GREETING)

    def cargo(self, host):
        index = registries.CargoIndex(self.lab, host)
        (self.folder / "Cargo.toml").write_text(
            '[package]\nname = "user"\nversion = "0.1.0"\n[lib]\npath = "lib.rs"\n'
            f'[dependencies]\n{index.package} = {{version = "1", registry = "lab"}}\n'
        )
        done = self.run(
            "cargo",
            "fetch",
            CARGO_REGISTRIES_LAB_INDEX=index.url,
            CARGO_NET_RETRY=0,
            RUSTUP_HOME=os.environ.get("RUSTUP_HOME", Path.home() / ".rustup"),
        )
        assert done.returncode or list(self.folder.glob(".cargo/registry/cache/*/lab-demo-1.0.0.crate"))
        return done

    def apt(self, host):
        archive = registries.AptArchive(self.lab, host)
        (self.folder / "lists/partial").mkdir(parents=True)
        (self.folder / "sources.list").write_text(archive.line)
        # Reads none of this machine's sources, and changes none of its state.
        (self.folder / "apt.conf").write_text(
            f'Dir::Etc::SourceList "{self.folder}/sources.list"; Dir::Etc::SourceParts "{os.devnull}";\n'
            f'Dir::State::Lists "{self.folder}/lists"; Dir::State::status "{os.devnull}";\n'
            f'Dir::Cache "{self.folder}"; APT::Sandbox::User "root"; Acquire::Retries "0";\n'
            'Acquire::GzipIndexes "false";\n#clear APT::Update;\n'
        )
        done = self.run("apt-get", "--config-file", self.folder / "apt.conf", "update", "--error-on=any")
        return self._left(done, f"lists/{host}_archive_Packages", registries.GREETING)
