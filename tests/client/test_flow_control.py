"""The flow control window is derived from the round-trip time."""

import time

import pytest

from feedline._transport.flow_control import FlowControlWindow


@pytest.mark.parametrize(
    ("seconds", "mebibytes", "call_count"),
    [([0], 8, 1), ([0.05, 0], 8, 2), ([0.06, 0.02, 0.02, 0.02], 64, 4), ([0.3, 0.006, 0.3, 0.3], 16, 4)],
)
def test_window_follows_fastest_round_trip_and_is_measured_once(monkeypatch, seconds, mebibytes, call_count):
    durations, window = [], FlowControlWindow()
    monkeypatch.setattr(time, "monotonic", lambda: sum(durations))
    for _ in range(2):
        assert window.get_size(lambda: durations.append(seconds[len(durations)])) == mebibytes << 20
    assert len(durations) == call_count


def test_window_is_measured_again_after_failed_round_trip():
    window = FlowControlWindow()
    with pytest.raises(ZeroDivisionError):
        window.get_size(lambda: 1 / 0)
    assert window.get_size(lambda: time.sleep(0.02)) == 64 << 20
