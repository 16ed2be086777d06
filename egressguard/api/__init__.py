"""The Python API. Import its names from `egressguard`; docs/python.md describes them."""

from egressguard.api.guard import Guard
from egressguard.api.jail import RunResult, run
from egressguard.api.offline import check, token
from egressguard.api.sandbox import ExecResult, Sandbox
from egressguard.api.shared import Decision, Error

__all__ = ["Decision", "Error", "ExecResult", "Guard", "RunResult", "Sandbox", "check", "run", "token"]
