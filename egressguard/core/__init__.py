"""All that the central promise rests on: nothing is dialled that the gate did not judge.

This package imports nothing else of ours. `docs/audit.md` says in which order to read it.
"""
