"""The guard as a process, with its listeners, signals and workers.

`serving.serve` is the one way to start such a process. `child` wraps it for a parent that wants to know when
the guard is ready, as `egressguard run` and `egressguard.Guard` do.
"""
