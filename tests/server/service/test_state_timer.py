"""The time that a stream spends in each state."""

import pytest

from feedline_server.service import state_timer


def test_slow_write_counts_as_backpressure(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(state_timer, "monotonic", lambda: clock[0])
    timer = state_timer.StateTimer()

    def spend_time(state, seconds):
        timer.enter_state(state)
        clock[0] += seconds

    for _ in range(100):
        spend_time(state_timer.PRODUCING, 0.5)
        spend_time(state_timer.WRITING, 0.002)
        timer.record_frame(3, 10)
    for _ in range(20):
        spend_time(state_timer.WRITING, 1)
        timer.record_frame(1, 10)
    spend_time(state_timer.WRITING, 0.001)
    assert timer.get_current_state()[0] == state_timer.SENDING
    clock[0] += 6.999
    assert timer.get_current_state() == (state_timer.BACKPRESSURED, pytest.approx(7))
    total, recent = timer.get_totals().to_proto(), timer.get_recent_totals().to_proto()
    assert (total.making_seconds, total.sending_seconds, total.held_seconds) == pytest.approx((50, 0.2, 27))
    assert (recent.making_seconds, recent.held_seconds, recent.elements) == pytest.approx((0, 16, 9))
