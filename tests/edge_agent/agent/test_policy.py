import pytest

from edge_agent.node import courier, mail
from edge_agent.node.messages import Policy
from edge_agent.roles import role_of
from edge_agent.settings import Settings
from edge_agent.steering import change_setting
from edge_agent.tiers import Tier
from edge_agent.worker import recipes
from tests.support import rows, train


def settings(home):
    with home.read() as tx:
        return home.settings(tx)


def test_a_change_on_the_hub_reaches_agents_once_and_their_own_settings_stay(bench):
    agent = bench.agent(records=100)
    change_setting(agent, "training.batch_size", "70")
    assert not bench.carry(bench.hub, agent).kinds
    change_setting(bench.hub, "training.steps", "5")
    change_setting(bench.hub, "training.batch_size", "90")
    bench.round(agent)
    run = train(agent)
    assert (run["steps"], round(run["expected_batch"])) == (5, 70)
    bench.round(agent)
    assert [row.state for row in rows(bench.hub, "outbox", kind="policy")] == ["delivered"]


def test_only_a_grant_changes_the_ceilings(bench):
    agent = bench.agent()
    change_setting(bench.hub, "privacy.ceilings.secret", "7")
    change_setting(bench.hub, "privacy.delta", "0.001")
    assert bench.carry(bench.hub, agent).kinds == {"policy": 1}
    assert (settings(agent).privacy.ceiling(Tier.SECRET), settings(agent).privacy.delta) == (
        3,
        1e-5,
    )
    bench.enrol(agent)
    assert settings(agent).privacy.ceiling(Tier.SECRET) == 7


@pytest.mark.parametrize("extra", [{"emcon": {"command": "true"}}, {"training": {"steps": -1}}])
def test_a_policy_cannot_carry_commands_or_nonsense(bench, extra):
    agent = bench.agent()
    before = settings(agent)
    with bench.hub.write() as tx:
        peer, policy = (
            mail.member(tx, agent.identity.public.node_id),
            Settings().for_fleet() | extra,
        )
        serial = tx.fact("numbered_policy")[0]
        mail.queue(bench.hub, tx, peer, Policy(2**40, policy), {"serial": serial, "updates": []})
    assert bench.carry(bench.hub, agent).faults
    assert settings(agent) == before


def test_neither_an_old_stick_nor_an_old_grant_undoes_a_change(bench, tmp_path):
    agent = bench.agent()
    change_setting(bench.hub, "training.steps", "5")
    courier.export(bench.hub, role_of(bench.hub), tmp_path / "old")
    change_setting(bench.hub, "training.steps", "6")
    bench.carry(bench.hub, agent)
    courier.take_in(agent, role_of(agent), tmp_path / "old")
    recipes.join(agent, tmp_path / "truck.grant", bench.recipe)
    assert settings(agent).training.steps == 6
