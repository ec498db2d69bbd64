import numpy as np
import pytest

from edge_agent.agent import updates
from edge_agent.codec import uplink
from edge_agent.errors import Refused
from edge_agent.hub import effects, publishing
from edge_agent.hub.effects import SharedDirection
from edge_agent.hub.publishing import Optimiser
from edge_agent.hub.vetting import Standard
from edge_agent.learning import Scores
from edge_agent.node import versions
from edge_agent.node.messages import Update
from edge_agent.tiers import Tier
from edge_agent.worker.jobs import Jobs
from store import models
from tests.support import Bench, blobs, recipe_of, rows, weights

FEATURES = 200
PARAMETERS = 3 * FEATURES + 3
RECIPE = recipe_of(f"nn.Linear({FEATURES}, 3)", "CLASSES = ['cat', 'dog', 'owl']")
PLAIN = {"momentum": 0, "look_ahead": 0}


def records(count, seed):
    return blobs(count, seed, FEATURES)


def make(tmp_path, holdout=None, **aggregation):
    return Bench(tmp_path, RECIPE, holdout=holdout or records(300, 99), aggregation=aggregation)


def towards(*amounts):
    """A change that moves each class's weight on its own feature."""
    change = np.zeros(PARAMETERS, np.float32)
    change[[0, FEATURES + 1, 2 * FEATURES + 2]] = amounts
    return change


def send(bench, agent, change, hub=None):
    base = rows(bench.hub, "versions")[-1]
    sent = uplink.quantise(np.float32(change), 1e-4, 1.0, np.inf)
    terms = Tier.SECRET, 1.0, 100, 60, sent.step, sent.payload
    with agent.write() as tx:
        updates.queue(agent, tx, 0, Update(0, b"", base.number, base.digest[:8], *terms))
    bench.carry(agent, hub or bench.hub)


def play(bench, agents, *changes):
    for agent, change in zip(agents, changes, strict=True):
        send(bench, agent, change)
    return bench.aggregate()


def states(bench, count):
    return [update.state for update in rows(bench.hub, "updates")[-count:]]


def alerts(bench, kind):
    return [alert.message for alert in rows(bench.hub, "alerts", kind=kind)]


def score(bench):
    return rows(bench.hub, "versions")[-1].score


def test_uneven_honest_agents_learn_and_trip_nothing(tmp_path):
    bench = make(tmp_path)
    agents = [bench.agent(name) for name in "abc"]
    for seed, agent in enumerate(agents):
        x, y = records(1500, seed)
        own = (y == seed) | (np.arange(len(y)) % 10 == 0)
        bench.add(agent, x[own], y[own])
    for _ in range(5):
        bench.round(*agents)
    assert set(states(bench, 15)) == {"counted"}
    assert alerts(bench, "distrusted") + alerts(bench, "withheld") == []
    newest = rows(bench.hub, "versions")[-1]
    assert newest.score > 0.9
    assert [name for name, _, _ in newest.class_scores] == ["cat", "dog", "owl"]
    assert sum(count * right for _, count, right in newest.class_scores) / 300 == pytest.approx(
        newest.score
    )


def test_an_agent_with_wrong_labels_is_set_aside_and_told_why(tmp_path):
    bench = make(tmp_path)
    agents = [bench.agent(name) for name in ("good", "fine", "bad")]
    for seed, agent in enumerate(agents):
        x, y = records(1500, seed)
        bench.add(agent, x, (y + 1) % 3 if seed == 2 else y)
    for _ in range(3):
        bench.round(*agents)
    assert states(bench, 3) == ["counted", "counted", "refused"]
    (alert,) = alerts(bench, "distrusted")
    assert alert.startswith("bad is distrusted")
    assert "distrusts this agent" in rows(agents[2], "outbox", kind="update")[-1].reason
    assert score(bench) > 0.95


def test_a_distrusted_agent_has_no_share_and_earns_its_way_back(tmp_path):
    bench = make(tmp_path, **PLAIN)
    agents = [bench.agent(name) for name in "ab"]
    good, before = towards(0.1, 0.1, 0.1), weights(bench.hub)
    play(bench, agents, good, -good)
    with bench.hub.read() as tx:
        moved = Optimiser.of(tx, models.newest(tx)).master - before
    assert moved[0] == pytest.approx(0.1, abs=0.04)
    seen = []
    for _ in range(4):
        play(bench, agents, good, good)
        seen += states(bench, 1)
    assert seen == ["refused"] * 3 + ["counted"]
    assert alerts(bench, "trusted") == ["b is trusted again, since its updates help"]


def test_a_relay_with_a_held_out_set_keeps_harm_out_of_its_sum(tmp_path):
    bench = make(tmp_path, **PLAIN)
    relay, good = bench.relay(), towards(0.1, 0.1, 0.1)
    for name, change in {"a": good, "b": -good}.items():
        send(bench, bench.agent(name, hub=relay), change, relay)
    Jobs(relay).pass_up()
    assert [update.state for update in rows(relay, "updates")] == ["relayed", "refused"]
    bench.carry(relay, bench.hub)
    assert bench.aggregate() == 1
    assert rows(bench.hub, "updates")[0].effect > 6


def test_judging_can_be_turned_off(tmp_path):
    bench = make(tmp_path)
    agents = [bench.agent(name) for name in "ab"]
    good = towards(0.1, 0.1, 0.1)
    play(bench, agents, good, -good)
    assert states(bench, 2) == ["counted", "refused"]
    bench.hub.save_settings({"aggregation": {"judge": False}})
    play(bench, agents, good, -good)
    assert states(bench, 2) == ["counted", "counted"]
    assert score(bench) is not None


def test_an_update_that_waits_for_more_agents_is_judged_once(tmp_path):
    bench = make(tmp_path, rule="median", buffer=3)
    agents = [bench.agent(name) for name in "abcd"]
    good = towards(0.1, 0.1, 0.1)
    assert play(bench, agents[:3], good, good, -good) is None
    first = rows(bench.hub, "updates")[0]
    assert play(bench, agents[3:], good) == 1
    assert states(bench, 4) == ["counted", "counted", "refused", "counted"]
    assert rows(bench.hub, "updates")[0].cosine == first.cosine


def test_a_robust_rule_with_no_agent_to_spare_goes_on_without_a_distrusted_one(tmp_path):
    bench = make(tmp_path, rule="median", buffer=3)
    agents, good = [bench.agent(name) for name in "abc"], towards(0.1, 0.1, 0.1)
    assert play(bench, agents, good, good, -good) == 1
    assert play(bench, agents[:2], good, good) == 2
    bench.enrol(agents[2])
    assert play(bench, agents[:2], good, good) is None


@pytest.mark.parametrize("task", ["classes", "ranges"])
def test_uneven_agents_are_trusted_under_a_loss_of_the_recipes_own(tmp_path, task):
    def data(count, seed):
        x, y = records(count, seed)
        return x, y if task == "classes" else np.float32(y + x[:, 5] / 4)

    loss = {
        "classes": "nn.functional.cross_entropy(out, y, reduction='none')",
        "ranges": "(out.sum(1) - y) ** 2",
    }
    recipe = recipe_of(f"nn.Linear({FEATURES}, 3)", f"def loss(out, y): return {loss[task]}")
    bench = Bench(tmp_path, recipe, holdout=data(600, 99))
    agents = [bench.agent(name) for name in "abcd"]
    for seed, agent in enumerate(agents):
        x, y = data(3000, seed)
        bench.add(agent, x[y.round() == seed % 3], y[y.round() == seed % 3])
    for _ in range(10):
        bench.round(*agents)
    assert all(update.effect is not None for update in rows(bench.hub, "updates"))
    assert alerts(bench, "distrusted") == []


def test_a_held_out_set_that_lacks_a_class_judges_no_agent(tmp_path):
    x, y = records(300, 99)
    bench = make(tmp_path, holdout=(x[y < 2], y[y < 2]))
    agent = bench.agent()
    for _ in range(2):
        play(bench, [agent], towards(0, 0, 0.05))
    (alert,) = alerts(bench, "unjudged")
    assert alert.endswith("the held-out set has fewer than 4 records of class owl")
    assert rows(bench.hub, "updates")[0].effect is None


def test_any_mix_of_classes_helps_along_the_shared_direction():
    generator = np.random.default_rng(0)
    apart = generator.normal(size=(5, 2000))
    means = apart - apart.mean(0) + 0.3 * generator.normal(size=2000) + 0.5 * (apart[0] - apart[1])
    shared = SharedDirection(np.float32(means[:, None] + generator.normal(0, 0.1, (5, 4, 2000))))
    assert means[1] @ means.mean(0) < means[0] @ means.mean(0) / 5
    assert all(shared.effect(np.float32(each)) > 2 for each in means)
    assert all(shared.effect(np.float32(-each)) < -2 for each in means)
    noise = [shared.effect(np.float32(generator.normal(size=2000))) for _ in range(500)]
    assert np.std(noise) == pytest.approx(1, abs=0.15)


def test_a_common_class_with_a_short_step_helps_as_much_as_a_rare_one():
    apart, shared = np.random.default_rng(0).normal(size=(2, 2000))
    means = np.float32([0.1 * shared - 0.3 * apart, 0.1 * shared + apart])
    common, rare = map(SharedDirection(np.stack([means, means], 1)).effect, means)
    assert common == pytest.approx(rare, rel=0.01)
    assert common > 0


@pytest.mark.parametrize(("usual", "distrusted"), [(0.0, False), (2.0, True)])
def test_slight_harm_adds_up_only_while_others_help(tmp_path, monkeypatch, usual, distrusted):
    def measure(home, held_out, sound, *_):
        return {each.update.id: at for each, at in zip(sound, [usual, usual, -1.5], strict=True)}

    monkeypatch.setattr(effects, "measure", measure)
    bench = make(tmp_path)
    agents = [bench.agent(name) for name in "abc"]
    for _ in range(6):
        play(bench, agents, *[towards(0.1, 0.1, 0.1)] * 3)
    assert len(alerts(bench, "distrusted")) == distrusted


def test_a_large_model_is_judged_through_a_sketch(tmp_path, monkeypatch):
    monkeypatch.setattr(effects, "_VALUES_HELD", 30 * 250)
    bench = make(tmp_path)
    good = towards(0.1, 0.1, 0.1)
    play(bench, [bench.agent(name) for name in "ab"], good, -good)
    helps, harms = (update.effect for update in rows(bench.hub, "updates"))
    assert helps == pytest.approx(-harms)
    assert helps > 6


@pytest.fixture
def learned(tmp_path):
    """A good model, and a held-out set that cannot judge agents, so only candidates are tried."""

    def with_settings(**aggregation):
        x, y = records(300, 99)
        bench = make(tmp_path, holdout=(x[y < 2], y[y < 2]), **aggregation)
        agents = [bench.agent(name) for name in "abcde"]
        play(bench, agents, *[towards(3, 3, 3)] * 5)
        assert score(bench) > 0.95
        return bench, agents

    return with_settings


def test_a_failing_candidate_is_withheld_and_learning_goes_on_without_its_cause(learned):
    bench, agents = learned(**PLAIN)
    good, bad = towards(0.2, 0.2, 0.2), towards(-30, 0, 0)
    assert play(bench, agents, good, bad, good, bad, good) == 2
    assert states(bench, 5) == ["counted", "refused", "counted", "refused", "counted"]
    (alert,) = alerts(bench, "withheld")
    assert "accuracy would go from" in alert
    assert alert.endswith("without the updates of b, d")
    assert score(bench) > 0.9


def test_withholding_everything_leaves_the_master_and_momentum_alone(learned):
    bench, agents = learned(momentum=0.2)
    before = rows(bench.hub, "versions")[-1]
    for agent in agents:
        send(bench, agent, towards(-30, 0, 0))
    with pytest.raises(Refused, match="a version was withheld"):
        Jobs(bench.hub).aggregate()
    assert set(states(bench, 5)) == {"refused"}
    assert rows(bench.hub, "versions")[-1] == before
    assert play(bench, agents, *[towards(-30, 0, 0)] * 5) is None
    # With no effects measured, nobody is distrusted, since nobody could earn the way back.
    assert play(bench, agents, *[towards(0.1, 0.1, 0.1)] * 5) == 2


def test_harmful_momentum_is_dropped_and_blames_nobody(learned):
    bench, agents = learned()
    with bench.hub.write() as tx:
        point = versions.load(tx, models.newest(tx))
        rushing = Optimiser(point.weights(), towards(-20, 0, 0))
        publishing.publish(bench.hub, tx, point, rushing, 0.0, "")
    assert play(bench, agents, *[towards(0.1, 0.1, 0.1)] * 5) == 3
    assert set(states(bench, 5)) == {"counted"}
    assert alerts(bench, "withheld")[0].endswith("without the momentum of earlier rounds")
    assert score(bench) > 0.95


def scores(right, doubts=None):
    labels = np.repeat([0, 1, 2], [950, 1000, 50])
    doubts = np.where(right, 0.1, 0.6) if doubts is None else doubts
    return Scores("accuracy", np.float32(right), np.float32(~right), True, labels, doubts)


def wrong_at(places):
    right = np.arange(2000) % 10 != 0
    right[places] = False
    return right


def test_a_rare_class_cannot_be_given_up():
    standard = Standard(scores(wrong_at([])), [], ["cat", "dog", "owl"])
    assert standard.fault(scores(wrong_at(slice(1990, None)))) is None
    fault = standard.fault(scores(wrong_at(slice(1950, None))))
    assert fault.startswith("it would miss 100% of class owl")


def test_new_confident_errors_fail_where_as_many_doubtful_ones_pass():
    standard, right = Standard(scores(wrong_at([])), [], None), wrong_at(slice(1, 1800, 25))
    assert standard.fault(scores(right)) is None
    assert "72 confident errors" in standard.fault(scores(right, np.where(right, 0.1, 0.99)))


def test_a_slow_decline_fails_but_the_newest_always_passes(tmp_path):
    now, slightly = wrong_at(slice(1, 2000, 20)), wrong_at(slice(1, 2000, 20))
    slightly[2:2000:50] = False
    best = type("Version", (), {"score": 0.9, "withdrawn": False, "class_scores": None})
    assert Standard(scores(now), [], None).fault(scores(slightly)) is None
    assert Standard(scores(now), [best], None).fault(scores(now)) is None
    assert "accuracy" in Standard(scores(now), [best], None).fault(scores(slightly))


def test_a_setback_that_noise_alone_would_cause_passes():
    standard, poor = Standard(scores(wrong_at([])), [], None), scores(wrong_at(slice(1, 2000, 10)))
    assert standard.fault(poor, [scores(wrong_at([3]))])
    assert standard.fault(poor, [scores(wrong_at(slice(3, 2000, 15)))]) is None


def test_outputs_that_are_not_finite_fail():
    fine = Scores("loss", -np.ones(50, "f4"), np.ones(50, "f4"), True)
    losses = np.float32([np.nan] + [0.5] * 49)
    assert "not finite" in Standard(fine, [], None).fault(Scores("loss", -losses, losses, True))


@pytest.mark.parametrize("turn", ["longer", "shorter", "colluding"])
def test_a_change_in_an_agent_raises_one_alert(tmp_path, turn):
    bench = Bench(tmp_path, RECIPE)
    agents, generator = [bench.agent(name) for name in "abc"], np.random.default_rng(0)
    for _ in range(5):
        play(bench, agents, *generator.normal(0, 0.01, (3, PARAMETERS)))
    assert alerts(bench, "changed") == []
    for _ in range(2):
        one, two, three = generator.normal(0, 0.01, (3, PARAMETERS))
        play(bench, agents, one, two, {"longer": 2 * three, "shorter": three / 2}.get(turn, two))
    found = alerts(bench, "changed")
    if turn == "colluding":
        assert [alert[:26] for alert in found] == [f"{n} has changed: its cosine " for n in "bc"]
    else:
        assert [alert[:24] for alert in found] == ["c has changed: its norm "]
        assert "its variance" in found[0]
    assert set(states(bench, 21)) == {"counted"}


@pytest.mark.parametrize(
    ("holdout", "odd", "share"),
    [
        (False, towards(0.25, 0.25, 0.25), (1.5 / 2.5) ** 2),
        (False, towards(-0.1, -0.1, -0.1), 0.5),
        (True, towards(-0.1, -0.1, -0.1), 0.0),
    ],
)
def test_quality_discounts_length_disagreement_and_harm(tmp_path, holdout, odd, share):
    aggregation = PLAIN | {"weights": "quality", "judge": False}
    bench = Bench(
        tmp_path, RECIPE, holdout=(holdout and records(300, 9)) or None, aggregation=aggregation
    )
    with bench.hub.read() as tx:
        before = Optimiser.of(tx, models.newest(tx)).master
    play(bench, [bench.agent(name) for name in "abcd"], *[towards(0.1, 0.1, 0.1)] * 3, odd)
    with bench.hub.read() as tx:
        moved = Optimiser.of(tx, models.newest(tx)).master - before
    assert moved[0] == pytest.approx((0.3 + share * odd[0]) / 4, rel=1e-2)
