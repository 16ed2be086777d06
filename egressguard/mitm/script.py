"""The script for mitmproxy: mitmdump -s "$(egressguard addon)" --set egressguard_policy=FILE"""

import os
import traceback

try:
    from egressguard.mitm.addon import install

    install()
except BaseException:
    # Left to itself, mitmdump would log the error and listen, for a moment, as an open proxy.
    traceback.print_exc()
    os._exit(1)
