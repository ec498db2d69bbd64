"""What short windows on a slow link cost beyond their bundles, and what saving it must not lose."""

import pytest

from tests.transport.rig import Rig
from transport.emulation import Quality

WINDOW = 1200
LARGEST_HELLO = 70


def window(rig, loses=lambda node, datagram: False):
    """Returns what both ends sent in it."""
    rig.agent.sent.clear()
    rig.hub.sent.clear()
    rig.loses = loses
    rig.call(WINDOW)
    rig.run(2 * WINDOW)
    return rig.agent.sent + rig.hub.sent


def missed_window(rig):
    return window(rig, lambda node, datagram: True)


def exchange(rig, loses=lambda node, datagram: False):
    update, model = rig.agent.queue(3000), rig.hub.queue(3000)
    sent = window(rig, loses)
    assert (rig.hub.inbox[-1], rig.agent.inbox[-1]) == (update, model)
    assert not rig.agent.outbox
    assert not rig.hub.outbox
    return sum(each.size for each in sent)


@pytest.fixture
def rig(tmp_path):
    """A link that has shown itself to lose nothing, except for one whole window."""
    rig = Rig(tmp_path, Quality(9600, 1.5))
    for _ in range(12):
        exchange(rig)
    missed_window(rig)
    exchange(rig)
    return rig


def test_an_exchange_costs_its_bundles_and_510_bytes(rig):
    assert exchange(rig) <= 6000 + 510


def test_a_missed_window_costs_a_few_hellos_and_no_data(rig):
    update = rig.agent.queue(3000)
    sent = missed_window(rig)
    assert len(sent) <= 7
    assert max(each.size for each in sent) <= LARGEST_HELLO
    window(rig)
    assert rig.hub.inbox[-1] == update


@pytest.mark.parametrize("opens", range(0, 800, 99))
def test_a_link_that_works_for_a_third_of_the_window_is_found(rig, opens):
    start = rig.now + opens
    exchange(rig, lambda node, datagram: not start <= rig.now <= start + WINDOW / 3 + 20)


def test_a_hub_that_only_listens_gets_an_update_in_the_third_window(rig):
    rig.hub.answers = False
    update = rig.agent.queue(3000)
    for _ in range(3):
        window(rig)
    assert rig.hub.inbox[-1] == update


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_lost_offer_costs_only_its_own_symbol(rig, direction):
    sender, _ = rig.ends(direction)

    def loses_first_symbol(node, datagram):
        return node is sender and sum(each.size > 1000 for each in node.sent) == 1

    assert exchange(rig, loses_first_symbol) < 7000 + 1000


def test_an_update_made_late_in_a_window_reaches_a_hub_that_has_restarted(rig):
    rig.call(WINDOW)
    rig.run(300)
    rig.hub.restart()
    update = rig.agent.queue(3000)
    assert rig.drain(30)
    assert rig.hub.inbox[-1] == update
