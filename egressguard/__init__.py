"""An egress allowlist proxy for AI agents' sandboxes."""

__version__ = "0.1.0"
