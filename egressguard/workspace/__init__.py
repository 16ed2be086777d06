"""A private copy of a project for the jail to work in, and the way back for that work.

Git does the comparing and merging, on three trees in a repository of our own: the `base` that the run began
with, the copy as it is now, and the user's files as they are now. Read the modules in this order:

1. `files` and `git` are the only two ways in which anything that the jail wrote is read.
2. `record` and `folders` say what is stored. `trees` takes snapshots and merges them.
3. `starting` makes a workspace or brings it up to date, with `project`, `ignoring` and `git_folder`.
4. `review` finds what waits, with `commits` and `marks`. `showing` prints it.
5. `applying` and `branches` plan what to take. `operation` carries out a plan or undoes it, with `writing`.
6. `discarding` drops work and removes workspaces. `migration` converts the layers of release 0.2.
"""

from collections.abc import Collection

# The folder that holds new files until all of them are complete. It is never copied or compared.
STAGING = ".egressguard-staging"
# Where the jail sees the objects that its git folders borrow.
HISTORY_INSIDE = "/run/egressguard-git"


class WorkspaceError(Exception):
    """The message says why, and what to do."""


class BadName(WorkspaceError):
    """A word on the command line names nothing of the run's."""


class Conflict(WorkspaceError):
    """Both sides changed the same thing, and nothing has been written."""

    def __init__(self, message: str, paths: Collection[str] = ()) -> None:
        super().__init__(message)
        self.paths = paths
