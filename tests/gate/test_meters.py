from egressguard.gate import meters
from egressguard.policy.rules import UploadLimit


def test_the_window_slides(monkeypatch):
    now = 0
    monkeypatch.setattr(meters.time, "monotonic", lambda: now)
    meter = meters.Meter(UploadLimit(100, 60))
    assert meter.take(70) == 70
    now = 30
    assert (meter.take(70), meter.take(1)) == (30, 0)
    now = 59.9
    assert meter.left() == 0
    now = 60
    assert meter.left() == 70
    now = 90
    assert meter.left() == 100
