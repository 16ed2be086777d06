"""Feeding one input in several cuts, as a network might deliver it."""

import random
import zlib
from itertools import pairwise

from egressguard.core.wire.attempt import Refusal

WAITING = "waiting"
_LONGEST_DRIP = 128


def cuts(data):
    """Whole first. The cuts depend on the input alone, so that a finding can be replayed."""
    yield [data]
    if len(data) > 1:
        chance = random.Random(zlib.crc32(data))
        places = sorted({0, len(data), *(chance.randrange(len(data)) for _ in range(4))})
        yield [data[start:end] for start, end in pairwise(places)]
    if 1 < len(data) <= _LONGEST_DRIP:
        yield [data[at : at + 1] for at in range(len(data))]


def one_verdict(read, data):
    """What `read(pieces)` returns, or the Refusal that it raises. Every cut must agree.

    Refusals agree if their reasons do: input that is both too long and malformed may be called either.
    """
    verdicts = []
    for pieces in cuts(data):
        try:
            verdicts.append(read(iter(pieces)))
        except Refusal as refusal:
            verdicts.append(refusal)
    whole, *others = (each.reason if isinstance(each, Refusal) else each for each in verdicts)
    assert all(other == whole for other in others), f"the verdict depends on the cut: {verdicts}"
    return verdicts[0]
