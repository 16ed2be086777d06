"""The jail, and what runs inside a sandbox."""
