"""Small things that the relay shares with its clients. It imports nothing, as each jail loads it."""

# The guard answers for this name itself.
GUARD_HOST = "egressguard.internal"
MOST_HEAD = 64 * 1024
# Where a sandbox with capture looks names up.
RESOLVER = "127.0.0.53"


def escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


def explain(error: OSError) -> str:
    return error.strerror or str(error)


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
