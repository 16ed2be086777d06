"""The jail of `egressguard run`.

`view` says what is visible, and bubblewrap builds that. `covers` says what must be read-only or hidden
within it, and the `warden` mounts those and keeps them. Git's folders are swapped for copies in the run's
layer. `first` is the jail's first process, and `session` runs it. `launch` starts the guard, and
`running` puts the rest together.
"""

INSIDE = "/run/egressguard"
SOCKET = f"{INSIDE}/proxy.sock"
TRUST = f"{INSIDE}/trust"
PROGRAM = f"{INSIDE}/bin/egressguard"
EMPTY_FILE = f"{INSIDE}/empty-file"
EMPTY_FOLDER = f"{INSIDE}/empty-folder"
CANNOT_BUILD = 125
# In bytes.
NEVER_ROTATED = 10**12
PROXY = ("127.0.0.1", 3128)


class JailError(Exception):
    """The jail cannot be built, or kept. The message says why and what to do."""
