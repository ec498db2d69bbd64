"""A local socket pair is a real kernel queue, which drains only when the test reads from it."""

import socket

import pytest

from transport.backlog import Backlog


class Radio:
    def __init__(self, near, far):
        self.near, self.far, self.now = near, far, 0.0
        self.backlog = Backlog(near.fileno(), lambda: self.now)

    def queue(self, count):
        for _ in range(count):
            with self.backlog.adding():
                self.near.send(bytes(1200))

    def transmit(self, count, seconds_each):
        """Returns the last estimate."""
        for _ in range(count):
            self.now += seconds_each
            self.far.recv(2000)
            estimate = self.backlog.seconds()
        return estimate


@pytest.fixture
def radio():
    near, far = socket.socketpair(type=socket.SOCK_DGRAM)
    with near, far:
        yield Radio(near, far)


def test_a_device_that_keeps_up_costs_no_time(radio):
    for _ in range(3):
        radio.queue(1)
        assert radio.transmit(1, 5.0) == 0


def test_a_new_datagram_waits_for_those_ahead_and_for_itself(radio):
    radio.queue(5)
    assert radio.transmit(2, 0.5) == pytest.approx(4 * 0.5)


def test_a_radio_that_has_caught_up_is_still_slow(radio):
    radio.queue(3)
    assert radio.transmit(3, 0.5) == pytest.approx(0.5, rel=0.05)
    radio.queue(4)
    assert radio.backlog.seconds() == pytest.approx(5 * 0.5, rel=0.05)


def test_datagrams_that_go_on_saved_credit_do_not_hide_the_pace(radio):
    radio.queue(3)
    radio.transmit(3, 0.5)
    radio.queue(3)
    assert radio.transmit(2, 0.001) == pytest.approx(2 * 0.5, rel=0.05)


def test_a_stall_counts_while_it_lasts_and_is_then_forgotten(radio):
    radio.queue(2)
    radio.now += 3600
    assert radio.backlog.seconds() == pytest.approx(3 * 3600)
    radio.transmit(2, 0.001)
    radio.now += 600
    assert radio.backlog.seconds() < 0.01
