"""Warnings about a valid policy: what allows more than it seems to, and what does nothing."""
