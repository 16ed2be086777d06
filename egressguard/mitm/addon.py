"""`install` is public under this name too."""

from egressguard.addon.addon import install

__all__ = ["install"]
