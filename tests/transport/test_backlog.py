"""A local socket pair is a real kernel queue. A radio drains it here, on a made-up clock."""

import socket
from collections import deque
from itertools import product

import pytest

from transport.backlog import Backlog
from transport.peer import RETRY_SECONDS

SIZE, HELLO = 1250, 100


class Radio:
    """`credit` is the bytes that it can save up while idle, as a traffic shaper does."""

    def __init__(self, rate, credit=0, stall=(0, 0)):
        self.rate, self.credit, self.stall = rate, credit, stall
        self.now, self.paid_until, self.left_at, self.waiting = 0.0, -1e9, [], deque()

    def fill_window(self, seconds, stated_rate, hellos=1):
        """Sends as the link and the gate do, and returns when each datagram left."""
        near, far = socket.socketpair(type=socket.SOCK_DGRAM)
        with near, far:
            near.setblocking(False)
            backlog = Backlog(near.fileno(), lambda: self.now)
            while True:
                size = HELLO if len(self.left_at) < hellos else SIZE
                if self.now + (airtime := 8 * size / stated_rate) > seconds:
                    return self.left_at
                self._drain(far)
                if self.now + backlog.seconds(size) >= seconds:
                    self.now += RETRY_SECONDS
                    continue
                if len(self.waiting) < 10:  # The link waits for answers.
                    near.send(bytes(size))
                    self._schedule(size)
                    self._drain(far)
                    backlog.note_sent(size)
                self.now += airtime

    def _schedule(self, size):
        begins = max(self.paid_until, self.now - 8 * self.credit / self.rate)
        self.paid_until = begins + 8 * size / self.rate
        if self.stall[0] <= max(self.now, self.paid_until) < self.stall[1]:
            self.paid_until = self.stall[1]
        self.left_at.append(max(self.now, self.paid_until))
        self.waiting.append(self.left_at[-1])

    def _drain(self, far):
        while self.waiting and self.waiting[0] <= self.now:
            self.waiting.popleft()
            far.recv(SIZE)


@pytest.mark.parametrize("rate", [2400, 9600, 24_000, 200_000])
@pytest.mark.parametrize("credit", [0, 1600, 30_000])
def test_nothing_leaves_late_on_a_radio_that_is_slower_than_stated(rate, credit):
    for tenths, stated_rate, hellos in product(range(70, 450, 19), (256e3, 2e6), (0, 1, 9)):
        left_at = Radio(rate, credit).fill_window(tenths / 10, stated_rate, hellos)
        assert max(left_at) < tenths / 10, (tenths, stated_rate, hellos)


@pytest.mark.parametrize("stated_share", [0.9, 1.02, 10])
@pytest.mark.parametrize(("rate", "seconds"), [(2400, 120), (9600, 40), (1e6, 20)])
def test_most_of_a_window_is_used(rate, seconds, stated_share):
    sent = len(Radio(rate).fill_window(seconds, rate * stated_share)) * SIZE
    assert sent > 0.8 * min(1, stated_share) * rate / 8 * seconds


@pytest.mark.parametrize("stall", [(0, 5.5), (3, 23), (10, 60)])
@pytest.mark.parametrize("rate", [64_000, 1e7])
def test_sending_goes_on_after_a_stall(stall, rate):
    left_at = Radio(rate, stall=stall).fill_window(80, 16_000)
    assert 78 < max(left_at) < 80
    assert sum(each > stall[1] for each in left_at) * SIZE > 0.9 * 2000 * (80 - stall[1])
