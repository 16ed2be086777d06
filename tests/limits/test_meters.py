from egressguard.core.policy.rules import Limit
from egressguard.limits import meters


def test_the_window_slides(monkeypatch):
    now = 0
    monkeypatch.setattr(meters.time, "monotonic", lambda: now)
    meter = meters.Meter("key", Limit(100, 60))
    meter.spend(70)
    now = 30
    assert meter.left() == 30
    meter.spend(30)
    assert meter.seconds_until_more() == 30
    now = 59.9
    assert meter.left() == 0
    now = 60
    assert meter.left() == 70
    now = 90
    assert meter.left() == 100
