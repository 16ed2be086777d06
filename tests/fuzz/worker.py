"""One target under atheris, which takes over the process: worker TARGET [libFuzzer's arguments]."""

import sys

import atheris

with atheris.instrument_imports(include=["egressguard", "h11", "idna"]):
    from tests.fuzz.catalogue import TARGETS

if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]].check)
    atheris.Fuzz()
