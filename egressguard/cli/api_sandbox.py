"""The program that `egressguard.Sandbox` starts: a run whose commands come over its standard input.

Its argument is the descriptor of a file that holds the request. SIGUSR1 ends the run as a success, and
SIGTERM as a failure.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from egressguard.config.settings import StartError
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.jail import CANNOT_BUILD, kernel
from egressguard.jail.flags import read_options
from egressguard.jail.launch import launch
from egressguard.jail.streams import say
from egressguard.tools.review.factory import make_page
from egressguard.workspace.files import remove_tree

# A container lasts only as long as its command. The jail needs none.
_WAIT = ["/bin/sh", "-c", "echo; read -r _"]


def _hold_open(request: dict[str, Any]) -> int:
    # The parent's thread may have blocked or ignored a signal, and a child inherits that.
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    kernel.signal_with_parent(signal.SIGTERM)
    if os.getppid() != request["parent"]:
        return CANNOT_BUILD
    try:
        # Before the change of folder, since the flags may hold relative paths.
        options = read_options(_WAIT, request["flags"])
        options = replace(options, harness=request["guard"], starts_empty=request["empty"])
        if options.starts_empty:
            os.mkdir(work := os.path.join(request["folder"], "work"))
            os.chdir(work)
        return launch(options, make_page)
    except (BadValue, PolicyError, StartError) as error:
        say(str(error))
        return CANNOT_BUILD


def main() -> int:
    with open(int(sys.argv[1])) as file:
        request = json.load(file)
    try:
        return _hold_open(request)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(OSError):
            remove_tree(Path(request["folder"]))


if __name__ == "__main__":
    sys.exit(main())
