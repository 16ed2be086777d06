"""The name by which the log's readers recognise a run of `verify`."""

import re

# `run` gives such a name only to a jail whose whole command is `verify`. A sandbox could forge a header or a
# host to pass for `verify`, but it cannot choose the name of its run.
VERIFY_RUN = re.compile(r"verify-[0-9a-f]{8}")
