"""Package registries behind the lab's origin, each with one small package. They serve until a reset.

PipIndex(lab).url      pip install --index-url URL lab-demo; then lab_demo.GREETING
NpmRegistry(lab).url   npm install --registry URL @lab/demo; then require("@lab/demo")
CargoIndex(lab).url    a sparse index with the crate lab-demo
AptArchive(lab).line   a line for sources.list, with the package lab-demo
"""

import hashlib
import io
import json
import tarfile
import zipfile
from base64 import b64encode

GREETING = "hello from the registry"


def _offer(lab, host, path, body, content_type="application/octet-stream"):
    def route(handler):
        found = handler.headers["Host"].partition(":")[0] == host and handler.command in ("GET", "HEAD")
        if found and handler.path.partition("?")[0] == path:
            handler.reply(body, headers={"Content-Type": content_type})
        else:
            _not_found(handler)

    lab.origin.routes[path] = route


def _not_found(handler):
    for _ in handler.body():
        pass
    handler.reply(status=404)


def _tarball(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def _wheel():
    info = "lab_demo-1.0.dist-info"
    files = {
        "lab_demo.py": f"GREETING = {GREETING!r}\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: lab-demo\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: lab\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


class PipIndex:
    """The wheel comes from a second host, as on the public index."""

    package = "lab-demo"

    def __init__(self, lab, host="pip.test", files_host="files.test"):
        self.host, self.files_host = host, files_host
        self.url = f"https://{host}/simple/"
        wheel, name = _wheel(), "lab_demo-1.0-py3-none-any.whl"
        link = f"https://{files_host}/packages/{name}#sha256={hashlib.sha256(wheel).hexdigest()}"
        page = f'<!DOCTYPE html><html><body><a href="{link}">{name}</a></body></html>'
        lab.origin.routes["/simple/"] = _not_found
        _offer(lab, host, f"/simple/{self.package}/", page.encode(), "text/html")
        _offer(lab, files_host, f"/packages/{name}", wheel)


class NpmRegistry:
    """npm asks for a scoped name with an encoded slash, and only that spelling is found here."""

    package = "@lab/demo"

    def __init__(self, lab, host="npm.test"):
        self.host = host
        self.url = f"https://{host}/"
        manifest = {"name": self.package, "version": "1.0.0"}
        tarball = _tarball(
            {
                "package/package.json": json.dumps(manifest),
                "package/index.js": f"module.exports = {GREETING!r};\n",
            }
        )
        path = f"/{self.package}/-/demo-1.0.0.tgz"
        dist = {
            "tarball": f"https://{host}{path}",
            "integrity": "sha512-" + b64encode(hashlib.sha512(tarball).digest()).decode(),
        }
        document = {
            "name": self.package,
            "dist-tags": {"latest": "1.0.0"},
            "versions": {"1.0.0": manifest | {"dist": dist}},
        }
        lab.origin.routes["/@lab"] = lab.origin.routes["/-/"] = lab.origin.routes["/npm"] = _not_found
        _offer(lab, host, "/@lab%2fdemo", json.dumps(document).encode(), "application/json")
        _offer(lab, host, path, tarball)


class CargoIndex:
    package = "lab-demo"

    def __init__(self, lab, host="cargo.test"):
        self.host = host
        self.url = f"sparse+https://{host}/index/"
        manifest = '[package]\nname = "lab-demo"\nversion = "1.0.0"\n'
        crate = _tarball({"lab-demo-1.0.0/Cargo.toml": manifest, "lab-demo-1.0.0/src/lib.rs": ""})
        checksum = hashlib.sha256(crate).hexdigest()
        entry = {"name": self.package, "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum}
        _offer(lab, host, "/index/config.json", json.dumps({"dl": f"https://{host}/crates"}).encode())
        _offer(lab, host, "/index/la/b-/lab-demo", json.dumps(entry).encode())
        _offer(lab, host, "/crates/lab-demo/1.0.0/download", crate)


class AptArchive:
    """Unsigned, and only its list of packages."""

    package = "lab-demo"

    def __init__(self, lab, host="apt.test"):
        self.host = host
        self.line = f"deb [trusted=yes] https://{host}/archive/ /\n"
        packages = f"Package: {self.package}\nVersion: 1.0\nArchitecture: all\nDescription: {GREETING}\n"
        digest = hashlib.sha256(packages.encode()).hexdigest()
        release = f"Date: Thu, 01 Jan 2015 00:00:00 UTC\nSHA256:\n {digest} {len(packages)} Packages\n"
        lab.origin.routes["/archive/"] = _not_found
        _offer(lab, host, "/archive/Release", release.encode())
        _offer(lab, host, "/archive/Packages", packages.encode())
