"""An egress allowlist proxy for AI agents' sandboxes. The names in `__all__` are its Python API."""

__version__ = "0.3.0"
__all__ = ["Decision", "Error", "ExecResult", "Guard", "RunResult", "Sandbox", "check", "run", "token"]

# Every command imports this package, so the API, and even `typing`, is loaded only when it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from egressguard.api import Decision, Error, ExecResult, Guard, RunResult, Sandbox, check, run, token
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'egressguard' has no attribute {name!r}")
        from egressguard import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
