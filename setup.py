"""Compiles the hot path with mypyc when a wheel is built. All else about the package is in pyproject.toml.

A checkout, and a machine with no C compiler, run the same source uncompiled. EGRESSGUARD_COMPILE=0 asks for
that, and EGRESSGUARD_COMPILE=1 makes a missing compiler an error.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import setup

# A class of these modules can be subclassed only by another of them.
COMPILED = {
    "asking": "approvals",
    "core": "dial gate grant",
    "core/net": "closing poller quota splice stream tasks",
    "core/policy": "addresses by_address by_name decision identity index model reasons request rules signers",
    "core/proxy": "channel connection context exchange handshakes http1 http1_session origins tunnel",
    "core/wire": """attempt chunked client_hello forwarding hello_retry http1 messages opening refusals
        requests""",
    "decrypt": "decrypter exchange resources bodies filtering inspection tls",
    "decrypt/http2": "connection frames heads session",
    "limits": "budgets connections counts",
    "log": "chain file floods metrics record recorder why writer",
    "mitm": "bodies",
    "serve": "listener turns",
    "tokens": "identities",
}
# `make lint` checks the types. Here the dependencies may be absent, so they are left out in every build.
MYPY_FLAGS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]


def can_compile() -> bool:
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    return bool(shutil.which(compiler)) and Path(sysconfig.get_path("include"), "Python.h").exists()


def extensions() -> list:
    wanted = os.environ.get("EGRESSGUARD_COMPILE")
    if "bdist_wheel" not in sys.argv or wanted == "0" or not (wanted == "1" or can_compile()):
        return []
    from mypyc.build import mypycify

    sources = [
        f"egressguard/{folder}/{name}.py" for folder, names in COMPILED.items() for name in names.split()
    ]
    # Most time goes to the interpreter's own functions, so a higher level only makes the build slower.
    return mypycify(
        [*MYPY_FLAGS, *sources], opt_level="1", debug_level="0", group_name="egressguard.hot_path"
    )


setup(ext_modules=extensions())
