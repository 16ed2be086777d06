"""Registries whose one package has releases of different ages. Each lives under a path, as mirrors do.

1.0.0 and 1.1.0 are old, and 1.2.0 was released an hour ago.
"""

import hashlib
import io
import json
import zipfile
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from functools import cache

from tests.lab.registries import _tarball

YOUNG = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
RELEASED = {
    "1.0.0": "2020-01-01T12:00:00Z",
    "1.1.0": "2021-01-01T12:00:00Z",
    "1.2.0": f"{YOUNG:%Y-%m-%dT%H:%M:%SZ}",
}
# Under `min_age: 7d`.
PASSES_AT = f"{YOUNG + timedelta(days=7):%Y-%m-%dT%H:%M:%SZ}"
JSON_INDEX = "application/vnd.pypi.simple.v1+json"


def _wheel(version):
    info = f"lab_demo-{version}.dist-info"
    files = {
        "lab_demo.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: lab-demo\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: lab\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue(), files[f"{info}/METADATA"].encode()


def _python(files_url):
    served, files = {}, []
    for version, date in RELEASED.items():
        (wheel, metadata), name = _wheel(version), f"lab_demo-{version}-py3-none-any.whl"
        served |= {f"/files/{name}": wheel, f"/files/{name}.metadata": metadata}
        hashes = {"sha256": hashlib.sha256(wheel).hexdigest()}
        files.append(
            {"filename": name, "url": f"{files_url}/files/{name}", "hashes": hashes, "size": len(wheel)}
        )
        files[-1] |= {"upload-time": date, "core-metadata": True}
    index = {"meta": {"api-version": "1.1"}, "name": "lab-demo", "files": files, "versions": list(RELEASED)}
    return served | {"/py/simple/lab-demo/": json.dumps(index).encode()}


def _npm(url):
    served, versions = {}, {}
    for version in RELEASED:
        manifest, path = {"name": "@lab/demo", "version": version}, f"/npm/@lab/demo/-/demo-{version}.tgz"
        served[path] = _tarball({"package/package.json": json.dumps(manifest)})
        integrity = "sha512-" + b64encode(hashlib.sha512(served[path]).digest()).decode()
        versions[version] = manifest | {"dist": {"tarball": url + path, "integrity": integrity}}
    tags = {"latest": "1.2.0", "next": "1.2.0", "legacy": "1.0.0"}
    document = {"name": "@lab/demo", "dist-tags": tags, "versions": versions, "time": RELEASED}
    return served | {"/npm/@lab%2fdemo": json.dumps(document).encode()}


def _cargo(url, files_url):
    served, lines = {}, []
    for version, date in RELEASED.items():
        folder, path = f"lab_demo-{version}", f"/crates/lab_demo/{version}/download"
        manifest = f'[package]\nname = "lab_demo"\nversion = "{version}"\n'
        served[path] = _tarball({f"{folder}/Cargo.toml": manifest, f"{folder}/src/lib.rs": ""})
        entry = {"name": "lab_demo", "vers": version, "deps": [], "features": {}, "yanked": False}
        lines.append(json.dumps(entry | {"cksum": hashlib.sha256(served[path]).hexdigest(), "pubtime": date}))
    config = json.dumps({"dl": f"{files_url}/crates", "api": url})
    return served | {
        "/cargo/config.json": config.encode(),
        "/cargo/la/b_/lab_demo": "\n".join(lines).encode(),
    }


@cache
def contents(url="https://mirror.test", files_url="https://files.test"):
    """All that the three registries serve, by path."""
    return _python(files_url) | _npm(url) | _cargo(url, files_url)


def answer(path, accept, served):
    """The status, type and body. As at the real registries, only one form of each index has the dates."""
    if (body := served.get(path)) is None:
        return 404, "text/plain", b""
    if path.startswith("/py/simple/"):
        if JSON_INDEX in accept:
            return 200, JSON_INDEX, body
        links = (f'<a href="{each["url"]}">{each["filename"]}</a>' for each in json.loads(body)["files"])
        return 200, "text/html", "".join(links).encode()
    if path.startswith("/npm/") and not path.endswith(".tgz"):
        short = "vnd.npm.install-v1" in accept
        return (
            200,
            "application/json",
            json.dumps(json.loads(body) | {"time": {}}).encode() if short else body,
        )
    return 200, "application/octet-stream", body


class Mirror:
    """Serves them at every name of the lab's origin, until a reset. With a `login`, an index needs it."""

    def __init__(self, lab, login=None):
        self.served = dict(contents())
        self._lab = lab
        self._login = login
        lab.origin.routes["/"] = self._serve

    def _serve(self, handler):
        for _ in handler.body():
            pass
        headers = handler.headers
        if self._login and headers["Host"] != "files.test" and headers["Authorization"] != self._login:
            handler.reply(status=401)
        elif headers["If-None-Match"]:
            handler.reply(status=304)
        else:
            status, kind, body = answer(handler.path, headers["Accept"] or "", self.served)
            handler.reply(body, status, {"Content-Type": kind, "ETag": '"same"'})

    def asked_for(self, text):
        return [each for each in self._lab.origin.requests if text in each.target]


def policy(rules="min_age: 7d", more=""):
    """One host has all three registries. `more` goes into each entry."""
    return f"""
allow:
  - {{host: mirror.test, packages: {{kind: pypi, path: /py/simple, files: [files.test], {rules}}}, {more}}}
  - {{host: mirror.test, packages: {{kind: npm, path: /npm, {rules}}}, {more}}}
  - {{host: mirror.test, packages: {{kind: cargo, path: /cargo, files: [files.test], {rules}}}, {more}}}
"""
