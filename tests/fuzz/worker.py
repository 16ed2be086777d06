"""One target under atheris, which takes over the process: worker TARGET [libFuzzer's arguments]."""

import sys

import atheris

# Elsewhere h11 is only the second opinion, and tracing it would slow the search.
TRACED = ["egressguard", "idna", *(["h11"] if sys.argv[1] == "chunked" else [])]

with atheris.instrument_imports(include=TRACED):
    from tests.fuzz.catalogue import TARGETS

if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]].check)
    atheris.Fuzz()
