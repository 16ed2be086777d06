"""With EGRESSGUARD_COMPILE=1, compiles the hot path with mypyc, as `make wheel` and the image do.

Otherwise the same source is installed as it is. All else about the package is in pyproject.toml.
"""

import os
import sys

from setuptools import setup

# The version is exact, because the conformance suite has run on what it makes.
COMPILER = "mypy==2.5.0"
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
    "decrypt/http2": "connection encoder frames heads session stream",
    "limits": "budgets connections counts",
    "log": "chain concern file floods metrics record recorder why writer",
    "mitm": "bodies",
    "serve": "listener turns",
    "tokens": "identities",
}
# `make lint` checks the types. Here the dependencies may be absent, so they are left out in every build.
MYPY_FLAGS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]


def extensions() -> list:
    from mypyc.build import mypycify

    sources = [
        f"egressguard/{folder}/{name}.py" for folder, names in COMPILED.items() for name in names.split()
    ]
    # Most time goes to the interpreter's own functions, so a higher level only makes the build slower.
    return mypycify(
        [*MYPY_FLAGS, *sources], opt_level="1", debug_level="0", group_name="egressguard.hot_path"
    )


if os.environ.get("EGRESSGUARD_COMPILE") != "1":
    setup()
else:
    # pip first asks what the build needs, and installs that. Only then does it ask for the wheel.
    setup(setup_requires=[COMPILER], ext_modules=extensions() if "bdist_wheel" in sys.argv else [])
