"""nginx from conda-forge: the fastest peer, and the HTTP/2 front of the model's origin."""

import subprocess
import sys
from pathlib import Path

from bench.stage import CannotRun, need
from tests.lab.guard import ROOT

_FOLDER = ROOT / ".cache" / "clients" / "nginx"
PROGRAM = _FOLDER / "sbin" / "nginx"


def install() -> None:
    """Call it before the lab is sealed. Debian's nginx is too old to serve CONNECT."""
    if not PROGRAM.exists():
        print("Installing nginx in .cache/clients", file=sys.stderr)
        create = [need("micromamba", "micromamba"), "create", "--quiet", "--yes", "--prefix", _FOLDER]
        if subprocess.run([*create, "--override-channels", "--channel=conda-forge", "nginx=1.31"]).returncode:
            raise CannotRun("nginx 1.31 did not install from conda-forge")


def command(folder: Path, workers: int, http: str) -> list[object]:
    """Writes its settings, with `http` as the inside of that block."""
    kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(f"""
        daemon off;
        user root root;
        pid {folder}/nginx.pid;
        worker_processes {workers};
        events {{ worker_connections 30000; multi_accept on; }}
        http {{ {temporary} {http} }}
    """)
    return [PROGRAM, "-e", "stderr", "-c", folder / "nginx.conf"]
