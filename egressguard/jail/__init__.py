"""The jail of `egressguard run`.

Read it in this order. These decide what the jail can reach:

1. `launch` checks what was asked (`flags`, `options`) and forks the `guard` with its `guard_settings`.
   `profiles` are saved flags, whose `api_keys` and `sharing` add to the options. `running` does the rest.
2. `view` says what is visible, with `toolchains`, `own_code`, `etc`, `home` and `trust` adding to it.
   It becomes a frozen `layout`, which says what the jail can do with a path.
   `workspaces` adds the private copy of the project: go on with `egressguard.workspace`.
3. `plan` lists the `covers`: what is read-only or hidden within the view, such as the guard's `own_files`.
   `survey` finds their hard links, and git's folders. `environment` chooses the variables.
4. `session` holds the order of the start, and leaves the isolation to a `backend`, which is `namespaces`.
   There, `bubblewrap` builds the jail, with the `seccomp` filter, and starts `first`, which holds the command
   back until the guard serves and the next step is done.
5. `network` sets up capture. `operations` lists the remaining mounts as data, and `mounting` makes them.

Under --image, the `container` package is the backend, in place of steps 4 and 5.
Under --guard, a `shared_guard` takes the place of the `guard`. `verifying` reads the result of --verify.
`memory` and `disk` keep a runaway command from filling either.
`redirects` puts pipes in place of files on the standard streams.
`terminal` joins the jail's terminal to the user's, through `terminal_output` and `terminal_keys`, and
shows the `screen` on which the user answers. `attention`, `refusals` and `record` only report.
`conclusion` says what work waits after the run, or applies it.
`kernel`, `paths` and `streams` are plumbing.

Outside the jail are `run` and its children: the guard, bubblewrap and the network helper. Each dies with
`run`.
"""

INSIDE = "/run/egressguard"
SOCKET = f"{INSIDE}/proxy.sock"
TRUST = f"{INSIDE}/trust"
PROGRAM = f"{INSIDE}/bin/egressguard"
EMPTY_FILE = f"{INSIDE}/empty-file"
EMPTY_FOLDER = f"{INSIDE}/empty-folder"
# The folders that `run --image` keeps in the state folder. They get removed, so no other name must match.
CONTAINER_FOLDERS = "container-" + "[0-9a-f]" * 14
VERIFY_FLAGS = ("--json", "--metadata")
# The only ones of the command's variables that `run --verify` gets. Others could change what it runs.
VERIFY_VARIABLES = (
    *("HTTPS_PROXY", "HOME", "EGRESSGUARD_PROTECT"),
    *("DOCKER_HOST", "CONTAINER_HOST", "DBUS_SESSION_BUS_ADDRESS", "SSH_AUTH_SOCK"),
)
CANNOT_BUILD = 125
# A size in bytes that no log reaches.
NEVER_ROTATED = 10**12
PROXY = ("127.0.0.1", 3128)


class JailError(Exception):
    """The jail cannot be built, or kept. The message says why and what to do."""
