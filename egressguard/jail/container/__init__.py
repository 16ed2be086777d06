"""`run --image`: the jail's plan, carried out by the `docker` command.

A run has two containers. The `relay`'s has no network but loopback, and alone sees the guard's socket. The
command's joins its network and its processes, with the `mounts` of the plan. So the relay is process 1, as in
the jail: the command cannot kill it, and ends when it does. The relay ends when `run` does.

`backend` holds the order of the start. The `image` names an `account`, which borrows the workspace, unless
it could read more than the user can in the `read_only` folders. The run's `folder` records what must be
removed and given back, for this run or for the next one after a crash.
"""

# Where the relay's image sees our code.
CODE = "/run/egressguard-code"
