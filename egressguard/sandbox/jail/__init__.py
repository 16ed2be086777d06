"""The jail of `egressguard run`.

`view` says what is visible, and bubblewrap builds that. `covers` says what must be read-only or hidden
within it, and the `warden` mounts those and keeps them. `first` is the jail's first process, and `session`
runs it all.
"""

INSIDE = "/run/egressguard"
SOCKET = f"{INSIDE}/proxy.sock"
TRUST = f"{INSIDE}/trust"
PROGRAM = f"{INSIDE}/bin/egressguard"
EMPTY_FILE = f"{INSIDE}/empty-file"
EMPTY_FOLDER = f"{INSIDE}/empty-folder"
PROXY = ("127.0.0.1", 3128)


class JailError(Exception):
    """The jail cannot be built, or kept. The message says why and what to do."""
