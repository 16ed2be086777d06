"""The one name of a run that has a meaning of its own in the log."""

import re

# `run` gives such a name only to a jail whose whole command is `verify`. Nothing inside a sandbox has a say
# in the name, as it would have in a header or a host.
VERIFY_RUN = re.compile(r"verify-[0-9a-f]{8}")
