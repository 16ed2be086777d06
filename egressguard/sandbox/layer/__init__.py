"""What a jail wrote that has not reached the real files, and the careful way out for it.

Each run has a `store.Layer` in the state folder. It holds a private copy of every git folder that the jail
sees (`private_git`), and with `--overlay` all that is written to the working directory (`overlay`).
`changes` lists and applies both. Without an overlay, `sweep` blocks the repositories that the jail makes, and
takes them in afterwards. All of a layer is the jail's choice, so it is read only through `files`, which
follows no link.
"""


class LayerError(Exception):
    """The message says why and what to do."""
