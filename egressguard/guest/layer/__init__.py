"""What a jail wrote that has not reached the real files, and the careful way out for it.

All of a layer is the jail's choice, so it is read only through `files`, which follows no link.
`places` says where a path of the jail's may lead. After those two, read:

1. `store`: each run has a layer in the state folder.
2. `git`: the layer holds a copy of every git folder that the jail sees, of which only history leaves.
3. With `--overlay` it holds all that is written to the working directory (`overlay`). `changes` lists and
   applies what waits, but for what `marks` holds back. `showing` prints it.
4. Without, `sweep` blocks (`blocking`) the repositories that the jail makes (`finding`), and takes them in
   afterwards. `finishing` runs that at the end.
"""


class LayerError(Exception):
    """The message says why and what to do."""
