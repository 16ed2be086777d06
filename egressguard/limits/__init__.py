"""Limits on connections, requests and uploads, and the stores that keep their counts."""
