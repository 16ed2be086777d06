"""A real git host: `git http-backend` behind the lab's origin."""

import subprocess
from base64 import b64encode

from tests.lab.guard import clean_environment
from tests.lab.programs import need

# Lets a client commit without any configuration.
AUTHOR = {
    "GIT_AUTHOR_NAME": "lab",
    "GIT_AUTHOR_EMAIL": "lab@example.com",
    "GIT_COMMITTER_NAME": "lab",
    "GIT_COMMITTER_EMAIL": "lab@example.com",
}


class GitServer:
    """Serves until the lab is reset, under any host name. It takes a push from whoever may read.

    server = GitServer(lab, tmp_path / "server", login=("x-access-token", "secret"))
    url = server.create("acme/widget")    # https://git.test/acme/widget.git, holding README
    """

    def __init__(self, lab, folder, login=None, host="git.test"):
        self.folder = folder
        self.host = host
        self._lab = lab
        self._git = need("git")
        self._authorization = login and "Basic " + b64encode(":".join(login).encode()).decode()
        self._environment = clean_environment(folder, GIT_CONFIG_NOSYSTEM=1, **AUTHOR)
        folder.mkdir(parents=True, exist_ok=True)

    def create(self, name):
        self._run("init", "--quiet", "--bare", "--template=", "--initial-branch=main", self.path(name))
        self.commit(name, "README", f"This is {name}.\n")
        self._lab.origin.routes[f"/{name}"] = self._serve
        return f"https://{self.host}/{name}.git"

    def path(self, name):
        """The bare repository, for serving it another way too."""
        return self.folder / f"{name}.git"

    def commit(self, name, file, text):
        """Add a commit to main on the server, and return its id."""
        parent = f"from {head}\n" if (head := self.refs(name).get("refs/heads/main")) else ""
        stream = (
            f"commit refs/heads/main\ncommitter lab <lab@example.com> 0 +0000\ndata 0\n{parent}"
            f"M 644 inline {file}\ndata {len(text.encode())}\n{text}\n"
        )
        self._run("-C", self.path(name), "fast-import", "--quiet", stdin=stream.encode())
        return self.refs(name)["refs/heads/main"]

    def refs(self, name):
        listing = self._run("-C", self.path(name), "for-each-ref", "--format=%(refname) %(objectname)")
        return dict(line.split() for line in listing.decode().splitlines())

    def _run(self, *arguments, stdin=b"", **variables):
        environment = self._environment | variables
        command = [self._git, *arguments]
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, check=True).stdout

    def _serve(self, handler):
        body = b"".join(handler.body())
        if self._authorization and handler.headers.get_all("Authorization") != [self._authorization]:
            handler.reply(b"log in first\n", 401, {"WWW-Authenticate": 'Basic realm="git"'})
            return
        path, _, query = handler.path.partition("?")
        output = self._run(
            "http-backend",
            stdin=body,
            GIT_PROJECT_ROOT=str(self.folder),
            GIT_HTTP_EXPORT_ALL="1",
            REMOTE_USER="lab",
            REQUEST_METHOD=handler.command,
            PATH_INFO=path,
            QUERY_STRING=query,
            CONTENT_LENGTH=str(len(body)),
            CONTENT_TYPE=handler.headers.get("Content-Type", ""),
            HTTP_CONTENT_ENCODING=handler.headers.get("Content-Encoding", ""),
            HTTP_GIT_PROTOCOL=handler.headers.get("Git-Protocol", ""),
        )
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        handler.reply(content, int(headers.pop("Status", "200")[:3]), headers)
