from tests.core.policy.conftest import decide, errors, load

__all__ = ["decide", "errors", "load"]
