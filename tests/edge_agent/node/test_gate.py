import errno
import math
import threading

import pytest

from edge_agent.errors import BadInput, Failure
from edge_agent.node import emcon, hooks, orders
from edge_agent.node.gate import Gate
from scheduler.emcon import OPEN, SILENT, Level, Mode
from scheduler.units import DAY, HOUR
from scheduler.windows import Once, Radio, Repeating, Window
from tests.support import rows

ALWAYS = Window(-math.inf, math.inf, Radio(8000), 1, -math.inf)


def full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


class Radioman:
    """Asks a gate that has just been started, as after a restart, unless told to keep one."""

    def __init__(self, home):
        self.home, self.book, self.clock, self.sent = home, home.orders, home.clock, []

    def gate(self, window=ALWAYS):
        gate = Gate(self.home, lambda datagram, address: self.sent.append(datagram))
        gate.window = window
        return gate

    def can_send(self, size=100, window=ALWAYS):
        before = len(self.sent)
        allowed = self.gate(window).send(bytes(size - 28), ("127.0.0.1", 9), 8000)
        assert len(self.sent) == before + allowed
        return allowed


@pytest.fixture
def node(bench):
    return Radioman(bench.hub)


def test_silence_holds_until_it_is_lifted(node):
    assert node.can_send()
    emcon.set_standing(node.book, SILENT)
    node.clock.reboot(off_for=400 * DAY)
    assert not node.can_send()
    assert node.gate().look_up("hub.example", pytest.fail, 8000) is None
    emcon.set_standing(node.book, OPEN)
    assert node.can_send()


def test_nothing_goes_outside_a_window(node):
    window = Window(node.clock.wall + 10, node.clock.wall + 20, Radio(8000), 1, 0)
    seen = []
    for _ in range(3):
        seen.append(node.can_send(window=window))
        node.clock.advance(10)
    assert seen == [False, True, False]
    assert not node.can_send(window=None)


def test_an_order_does_not_return_while_a_packet_is_leaving(node):
    leaving, let_go = threading.Event(), threading.Event()
    gate = Gate(node.home, lambda *_: (leaving.set(), let_go.wait(60)))
    gate.window = ALWAYS
    sender = threading.Thread(target=gate.send, args=(b"", ("127.0.0.1", 9), 8000))
    sender.start()
    leaving.wait(60)
    order = threading.Thread(target=emcon.set_standing, args=(node.book, SILENT))
    order.start()
    order.join(0.3)
    waited = order.is_alive()
    let_go.set()
    order.join()
    sender.join()
    assert waited
    assert not node.can_send()


@pytest.mark.parametrize("content", [None, b"", b"{}", b"[1]", b"\xff\x00", b'{"format": 1}'])
def test_unreadable_orders_mean_silent(node, content):
    path = node.home.paths.emcon / "orders.json"
    path.unlink() if content is None else path.write_bytes(content)
    assert not node.can_send()
    emcon.add_order(node.book, SILENT, 10.0)
    node.clock.advance(20)
    assert not node.can_send()


def test_a_full_disk_cannot_stop_an_order_of_silence(node, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(orders, "write_atomically", full)
        emcon.set_standing(node.book, SILENT)
    assert not node.can_send()
    assert "could not be saved" in emcon.set_standing(node.book, OPEN).journal[0][2]
    monkeypatch.setattr(orders, "write_atomically", full)
    with pytest.raises(Failure, match="now silent"):
        emcon.add_order(node.book, SILENT, 10.0)
    node.clock.advance(20)
    assert not node.can_send()


def test_the_strictest_order_wins_and_each_ends_on_its_own(node):
    emcon.add_order(
        node.book, Level("low", Mode.RESTRICTED, 5000, None, ("update", "report")), 3 * HOUR
    )
    emcon.add_order(node.book, Level("brief", Mode.RESTRICTED, 9000, 30, ("update",)), 2 * HOUR)
    emcon.add_order(node.book, SILENT, HOUR)
    emcon.set_standing(node.book, OPEN)
    seen = []
    for _ in range(4):
        level = node.book.read().orders.level
        seen.append((level.mode, level.bytes_per_hour, level.seconds_per_hour, level.kinds))
        node.clock.advance(HOUR)
    assert seen == [
        ("silent", None, None, None),
        ("restricted", 5000, 30, ("update",)),
        ("restricted", 5000, None, ("update", "report")),
        ("open", None, None, None),
    ]


def test_a_recurring_order_comes_round_until_it_is_cancelled(node):
    emcon.add_order(node.book, SILENT, Repeating(node.clock.wall + HOUR, HOUR, 3 * HOUR))
    seen = []
    for _ in range(7):
        seen.append(node.can_send())
        node.clock.advance(HOUR)
    assert seen == [True, False, True, True, False, True, True]
    emcon.cancel(node.book, 1)
    assert node.can_send()


def test_an_order_that_is_already_over_is_refused_and_changes_nothing(node):
    with pytest.raises(BadInput, match="over already"):
        emcon.add_order(node.book, SILENT, Once(node.clock.wall - 20, node.clock.wall - 10))
    assert node.can_send()


def six_hours(node, kind):
    when = 6.0 * HOUR if kind == "for" else Once(node.clock.wall, node.clock.wall + 6 * HOUR)
    emcon.add_order(node.book, SILENT, when)


@pytest.mark.parametrize("kind", ["for", "until"])
@pytest.mark.parametrize("step", [-1.8e9, -DAY, -90, 90, 7 * HOUR, 10 * DAY])
def test_after_a_clock_step_only_the_operator_can_end_silence(node, kind, step):
    six_hours(node, kind)
    node.clock.wall += step
    node.book.keep_time()
    node.clock.wall -= step
    node.clock.advance(7 * HOUR)
    assert not node.can_send()
    assert "jumped" in emcon.clock_doubt(node.book.read().orders)
    emcon.confirm_clock(node.book)
    assert node.can_send()


def test_confirming_a_stepped_clock_does_not_shorten_a_duration(node):
    six_hours(node, "for")
    node.clock.wall += 7 * HOUR
    emcon.confirm_clock(node.book)
    node.clock.advance(6 * HOUR - 1)
    assert not node.can_send()
    node.clock.advance(2)
    assert node.can_send()


@pytest.mark.parametrize("kind", ["for", "until"])
def test_many_small_steps_do_not_shorten_silence(node, kind):
    six_hours(node, kind)
    for _ in range(71):
        node.clock.advance(300)
        node.clock.wall += 55
        node.book.keep_time()
        assert not node.can_send()


@pytest.mark.parametrize("kind", ["for", "until"])
def test_a_clock_that_leaps_while_switched_off_does_not_end_silence(node, kind):
    six_hours(node, kind)
    node.clock.advance(2 * HOUR)
    node.book.keep_time()
    node.clock.reboot(off_for=30 * DAY)
    node.clock.advance(4 * HOUR - 1)
    assert not node.can_send()
    node.clock.advance(2)
    assert node.can_send()


def test_a_boot_in_1970_is_silent_if_any_order_is_timed(node):
    emcon.add_order(node.book, SILENT, Once(node.clock.wall + DAY, node.clock.wall + 2 * DAY))
    node.clock.reboot(off_for=-node.clock.wall)
    assert not node.can_send()


def test_with_no_timed_order_a_step_is_reported_but_shuts_nothing(node):
    emcon.add_order(node.book, SILENT, 10.0)
    node.clock.advance(20)
    node.clock.wall += DAY
    assert node.can_send()
    assert emcon.clock_doubt(node.book.read().orders) == "it jumped forward 1d"


@pytest.mark.parametrize("caps", [(5000, None), (None, 5.0)])
def test_hourly_caps_outlast_restarts_and_clock_steps(node, caps):
    emcon.set_standing(node.book, Level("restricted", Mode.RESTRICTED, *caps))
    assert [node.can_send(1000) for _ in range(6)] == [True] * 5 + [False]
    node.clock.wall += DAY
    node.clock.reboot()
    node.clock.advance(HOUR - 1)
    assert not node.can_send(1000)
    node.clock.advance(2)
    assert node.can_send(1000)


def test_an_allowance_is_for_one_window_and_counts_both_ways(node):
    def window(opened):
        return Window(0, math.inf, Radio(8000, byte_allowance=3000), 1, opened)

    node.gate(window(1)).count_received(1000 - 28)
    assert [node.can_send(1000, window(1)) for _ in range(3)] == [True, True, False]
    assert node.can_send(1000, window(2))


def test_a_name_is_not_looked_up_on_the_edge_of_silence(node):
    emcon.add_order(node.book, SILENT, Once(node.clock.wall + 10, node.clock.wall + 20))
    assert node.gate().look_up("hub.example", str.upper, 8000) == "HUB.EXAMPLE"
    node.clock.advance(9)
    assert node.gate().look_up("hub.example", pytest.fail, 8000) is None


def test_every_change_is_logged_once_and_announced_once(node, tmp_path):
    node.home.save_settings(
        {"emcon": {"command": f'echo "$EDGE_AGENT_EMCON $EDGE_AGENT_LEVEL" >> {tmp_path}/seen'}}
    )
    for level in (Level("$(false); x", Mode.SILENT), OPEN):
        emcon.set_standing(node.book, level)
        for _ in range(2):
            assert hooks.announce_emcon(node.home) is None
            hooks.log_emcon_changes(node.home)
    assert (tmp_path / "seen").read_text() == "silent $(false); x\nopen open\n"
    assert len(rows(node.home, "audit", event="emcon")) == 2


def test_a_boot_with_the_clock_set_back_is_noticed_before_an_order_begins(node):
    emcon.add_order(
        node.book, SILENT, Once(node.clock.wall + 12 * HOUR, node.clock.wall + 18 * HOUR)
    )
    node.clock.advance(11 * HOUR)
    node.book.keep_time()
    node.clock.reboot(off_for=-10 * HOUR)
    assert not node.can_send()


def test_a_boot_with_the_clock_far_ahead_does_not_erase_a_coming_order(node):
    emcon.add_order(node.book, SILENT, Once(node.clock.wall + HOUR, node.clock.wall + 2 * HOUR))
    node.clock.reboot(off_for=365 * DAY)
    node.book.keep_time()
    node.clock.wall -= 365 * DAY
    emcon.confirm_clock(node.book)
    assert node.can_send()
    node.clock.advance(1.5 * HOUR)
    assert not node.can_send()


def test_an_order_that_cannot_be_saved_says_so_even_under_silence(node, monkeypatch):
    emcon.set_standing(node.book, SILENT)
    monkeypatch.setattr(orders, "write_atomically", full)
    with pytest.raises(Failure, match="could not be saved"):
        emcon.add_order(node.book, SILENT, 10.0)


def test_a_timed_order_s_start_and_end_are_logged(node):
    emcon.add_order(node.book, SILENT, Once(node.clock.wall + 10, node.clock.wall + 20))
    for _ in range(3):
        node.clock.advance(11)
        node.book.keep_time()
    hooks.log_emcon_changes(node.home)
    assert [entry.message for entry in rows(node.home, "audit", event="emcon")[1:]] == [
        "order 1 began; the level is silent",
        "order 1 ended; the level is open",
    ]


def test_the_radio_is_still_switched_when_the_settings_are_spoiled(node, tmp_path):
    node.home.save_settings({"emcon": {"command": f"echo $EDGE_AGENT_EMCON > {tmp_path}/radio"}})
    hooks.announce_emcon(node.home)
    node.home.paths.settings.write_text("[emcon")
    emcon.set_standing(node.book, SILENT)
    announcer = hooks.EmconAnnouncer(node.home)
    announcer.attend()
    announcer.stop()
    assert (tmp_path / "radio").read_text() == "silent\n"
