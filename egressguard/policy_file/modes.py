"""A policy's mode as it is shown. A client may have a mode of its own, so the top level's can mislead."""

from collections.abc import Sequence

from egressguard.core.policy.model import DEFAULT_CLIENT, Mode, Policy

_MOST_NAMED = 3


def client_modes(policy: Policy) -> dict[str, Mode]:
    return {name: policy.scope(name).mode for name in policy.clients or [DEFAULT_CLIENT]}


def reporting_clients(policy: Policy) -> list[str]:
    return [name for name, mode in client_modes(policy).items() if mode is Mode.REPORT]


def mode_of(policy: Policy) -> str:
    return mode_text(policy.mode, reporting_clients(policy))


def mode_text(mode: str, reporting: Sequence[str], count: int = 0) -> str:
    """Such as "enforce, but report for builder". `count` is for a list of clients that was cut."""
    if mode == Mode.REPORT or not reporting:
        return str(mode)
    named = reporting[:_MOST_NAMED]
    others = max(count, len(reporting)) - len(named)
    return f"{mode}, but report for {', '.join(named)}" + (f" and {others:,} more" if others else "")
