"""The program that `egressguard.run` starts.

Its argument is the descriptor of a file that holds the request. It empties the file, and writes there only if
the run is refused, so that a mistake is never taken for the command's exit status.
"""

import json
import sys

from egressguard.config.settings import StartError
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.jail import CANNOT_BUILD
from egressguard.jail.flags import read_options
from egressguard.jail.launch import launch
from egressguard.tools.review.factory import make_page


def main() -> int:
    with open(int(sys.argv[1]), "r+") as file:
        request = json.load(file)
        file.seek(0)
        file.truncate()
        try:
            return launch(read_options(request["command"], request["flags"]), make_page)
        except (BadValue, PolicyError, StartError) as error:
            json.dump(str(error), file)
            return CANNOT_BUILD


if __name__ == "__main__":
    sys.exit(main())
