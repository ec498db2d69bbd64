from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from edge_agent.codec import uplink
from edge_agent.errors import BadInput
from edge_agent.hub import intake, pushes
from edge_agent.settings import validated
from edge_agent.simulator.scenario import USUAL_START, Scenario, read_scenario
from edge_agent.steering import change_setting
from edge_agent.worker import due
from scheduler.units import DAY, HOUR
from tests.edge_agent.simulator.fleets import ROUGH, windows
from tests.support import RECIPE, blobs, rows

ALWAYS = [{"always": True, "rate": "256kbit"}]


@pytest.fixture
def unfitted(monkeypatch):
    """Updates keep their size, however small the window."""
    monkeypatch.setattr(uplink, "COARSEST_STEP", 0)


def test_a_seed_replays_exactly(simulate):
    def run(seed):
        return simulate(
            6, {"count": 2, "link": ROUGH}, faults={"until": "2d", "restarts": 5}, seed=seed
        )

    assert run(1) == run(1) != run(2) | {"seed": 1}


@pytest.mark.parametrize("size", [1, 3])
def test_a_small_fleet_makes_a_round_of_every_window(simulate, size):
    report = simulate(4, {"count": size})
    assert report["version"] >= 7
    assert all(agent["updates_counted"] >= 7 for agent in report["agents"])


def test_the_fleet_goes_on_without_an_agent_that_never_comes_back(simulate):
    report = simulate(8, {"count": 2}, {"offline": [{"from": "1d"}]})
    assert report["days"][8]["version"] - report["days"][4]["version"] >= 8
    assert report["agents"][2]["updates_made"] <= 4


def test_a_week_offline_with_data_arriving_does_not_burn_the_budget(simulate):
    away = {"records_per_day": 50, "offline": [{"from": "1d", "for": "7d"}]}
    report = simulate(10, away)
    assert report["days"][8]["epsilon_spent"] == report["days"][3]["epsilon_spent"]
    assert report["fleet"]["updates_made"] <= 9
    assert report["days"][10]["version"] >= report["days"][8]["version"] + 3


def test_a_link_that_is_always_open_does_not_burn_the_budget(simulate):
    report = simulate(3, {"count": 2, "windows": ALWAYS})
    assert [agent["updates_made"] for agent in report["agents"]] == [12, 12]


def test_a_bundle_that_needs_nine_windows_arrives_while_newer_ones_appear(simulate, unfitted):
    thin = {"windows": [{"length": "9s", "every": "3h", "rate": "9.6kbit"}], "records_per_day": 50}
    arrivals = []

    def watch(fleet):
        fleet.world.at(3 * DAY - 1, lambda: arrivals.extend(rows(fleet.hub.home, "updates")))
        fleet.world.at(0.1 * DAY, lambda: fleet.members[0].collect(50))

    settings = {"codec": {"uplink_step": 2.7}}
    fleet = simulate(3, thin, parameters=780_000, settings=settings, prepare=watch)["fleet"]
    days = (arrivals[0].received[1] - 1000) / DAY
    assert [update.sequence for update in arrivals[:1]] == [1]
    assert 8 <= days * 8 < 12
    assert fleet["updates_made"] > len(arrivals)


def test_learning_goes_on_after_a_round_whose_updates_are_all_refused(simulate, monkeypatch):
    monkeypatch.setattr(intake, "_knows_base", lambda tx, update: update.sequence != 2)
    report = simulate(4, {"count": 3})
    assert report["fleet"]["updates_refused"] == 3
    assert report["version"] >= 5


def test_an_agent_fifty_versions_behind_catches_up_with_one_delta(simulate):
    models = []

    def watch(fleet):
        peer_id = fleet.members[1].host.home.identity.public.node_id
        fleet.world.at(
            4.2 * DAY,
            lambda: models.extend(
                rows(fleet.hub.home, "outbox", peer_id=peer_id, state="delivered")
            ),
        )

    settings = {
        "training": {"min_interval": "1h"},
        "privacy": {"runs_per_record": 200},
        "aggregation": {"buffer": 1},
    }
    report = simulate(
        5, {"windows": ALWAYS}, {"offline": [{"for": "3.9d"}]}, settings=settings, prepare=watch
    )
    assert models[0].base_version == 0
    assert models[0].details["version"] > 50
    late = report["agents"][1]
    assert (late["updates_refused"], late["updates_counted"] > 0) == (1, True)


@pytest.mark.parametrize("announced", [True, False])
def test_a_silent_agent_deploys_model_after_model_at_thirty_percent_loss(simulate, announced):
    silent = {"link": {"loss": 0.3}, "emcon": [{"from": "1d", "announced": announced}]}
    seen = []

    def watch(fleet):
        home, air = fleet.members[2].host.home, fleet.members[2].air
        for day in (1, 2, 3, 4):
            fleet.world.at(
                day * DAY + 7200,
                lambda: seen.append(
                    (rows(home, "checkpoints", name="deployed")[0].version, air.bytes_up)
                ),
            )

    simulate(4.5, {"count": 2}, silent, parameters=26_000, prepare=watch)
    assert all(before[0] < after[0] and before[1] == after[1] for before, after in pairwise(seen))


@pytest.mark.parametrize(("skipping", "hours"), [(True, {36}), (False, {24, 36})])
def test_a_first_quiet_window_gets_no_push(simulate, skipping, hours):
    quiet = {"windows": [{"length": "5m", "every": "12h", "rate": "96kbit"}]}
    quiet["offline"] = [{"from": "20h", "for": "20h"}]
    logged = []

    def watch(fleet):
        fleet.world.at(2 * DAY, lambda: logged.extend(rows(fleet.hub.home, "audit", event="push")))

    settings = {"push": {"skip_one_window": skipping}, "aggregation": {"buffer": 1}}
    simulate(2.1, {"windows": ALWAYS}, quiet, settings=settings, prepare=watch)
    assert {(entry.at - USUAL_START) // 3600 for entry in logged} == hours


def test_pushes_keep_to_their_byte_budget(simulate):
    silent = {"emcon": [{"from": "2h"}], "windows": ALWAYS}
    settings = {"push": {"bytes_per_day": "10kB"}}
    report = simulate(3, {"windows": ALWAYS}, silent, parameters=26_000, settings=settings)
    assert 10_000 < report["agents"][1]["bytes_down"] < 45_000


def test_a_restricted_agent_keeps_to_its_caps_and_kinds_and_still_delivers(simulate, unfitted):
    def restricted(**caps):
        return {"windows": ALWAYS, "emcon": [{"level": "restricted", **caps}]}

    groups = (
        restricted(bytes_per_hour="3kB"),
        restricted(airtime_per_hour="100ms"),
        restricted(kinds=["schedule"]),
    )
    settings = {"codec": {"uplink_step": 2}}
    by_bytes, by_time, by_kind = simulate(2, *groups, parameters=80_000, settings=settings)[
        "agents"
    ]
    # An update is about 10 kB, and either cap lets about 3 kB through in an hour.
    assert by_bytes["median_wait_hours"] > 2
    assert by_time["median_wait_hours"] > 2
    assert (by_kind["updates_arrived"], by_kind["version"] > 0) == (0, True)


def test_a_real_recipe_gets_more_accurate_day_by_day(cli, tmp_path):
    (tmp_path / "recipe.py").write_text(RECIPE)
    np.savez(tmp_path / "all.npz", **dict(zip("xy", blobs(3000), strict=True)))
    (tmp_path / "plan.toml").write_text(
        'days = 3\nmodel = { recipe = "recipe.py", data = "all.npz" }\n[[agents]]\ncount = 3\n'
        'windows = [{ length = "20m", every = "12h", rate = "9.6kbit" }]'
    )
    days = cli(tmp_path, "simulate", tmp_path / "plan.toml", "--json")["days"]
    assert days[0]["accuracy"] < 0.9 < days[-1]["accuracy"]
    assert "ACCURACY" in cli(
        tmp_path, "simulate", tmp_path / "plan.toml", "--plot", tmp_path / "p.png"
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[3] / "configs/scenarios").glob("*.toml")), ids=str
)
def test_the_shipped_scenarios_are_valid(path):
    assert read_scenario(path).agents


def test_a_misspelt_key_is_named_with_the_nearest_right_one(cli, tmp_path):
    (tmp_path / "s.toml").write_text("days = 1\nmodel.parameters = 9\n[[agents]]\nlink.los = 0.1")
    assert "did you mean agents.link.loss" in cli(
        tmp_path, "simulate", tmp_path / "s.toml", status=2
    )


def test_other_mail_for_a_silent_agent_does_not_keep_its_models_back(simulate):
    def retune(fleet):
        for half_day in range(1, 6):
            change = partial(change_setting, fleet.hub.home, "training.steps", str(half_day))
            fleet.world.at(half_day * DAY / 2 - 60, change)

    report = simulate(3, {}, {"emcon": [{"from": "2h"}]}, prepare=retune)
    assert report["agents"][1]["deployed"] >= report["version"] - 2 > 0


def test_an_ordered_push_brings_the_newest_model_even_behind_an_older_push(simulate):
    slow = {"windows": [{"always": True, "rate": "2400bit"}], "emcon": [{"from": "1h"}]}
    ordered = []

    def meddle(fleet):
        def during_a_push():
            ordered.append(due.roll_back(fleet.hub.home, None, 0))
            fleet.promises.models.note_newest()
            change_setting(fleet.hub.home, "push.bytes_per_day", "0")
            pushes.request(fleet.hub.home, "group0-1", None, None)
            fleet.hub.ring()

        def once_a_push_begins():
            if fleet.world.now > 3600 and not ordered:
                ordered.append(None)
                fleet.world.after(5, during_a_push)

        fleet.members[0].air.on_datagram = once_a_push_begins

    report = simulate(0.35, slow, {"windows": ALWAYS}, parameters=26_000, prepare=meddle)
    assert report["agents"][0]["version"] == ordered[1]


@pytest.mark.parametrize("error", [-USUAL_START, 10 * DAY])
def test_pushes_go_on_after_the_hubs_clock_was_wrong(simulate, error):
    def meddle(fleet):
        def set_clock(error):
            fleet.hub.clock_error = error
            fleet.hub.ring()

        fleet.world.at(3 * HOUR, partial(set_clock, error))
        fleet.world.at(12 * HOUR + 8, partial(set_clock, 0))

    silent = {"emcon": [{"from": "1h"}], "windows": windows("12h", allowance="4kB")}
    settings = {"aggregation": {"buffer": 1}, "training": {"steps": 1}}
    report = simulate(2.1, {}, silent, settings=settings, prepare=meddle)
    assert report["agents"][1]["deployed"] >= 3


def test_relays_are_reported_and_their_agents_count(cli, tmp_path):
    (tmp_path / "plan.toml").write_text(
        "days = 2\nmodel.parameters = 500\nsettings.training.steps = 1\n"
        '[[relays]]\nname = "ship"\ncourier_every = "12h"\n'
        '[[agents]]\ncount = 2\nrecords = 200\nrelay = "ship"\n'
        'windows = [{ length = "20m", every = "12h", rate = "9.6kbit" }]'
    )
    report = cli(tmp_path, "simulate", tmp_path / "plan.toml", "--json")
    (ship,) = report["relays"]
    assert report["days"][-1]["updates_counted"] > ship["updates_counted"] >= report["version"] > 1
    assert "sums made" in cli(tmp_path, "simulate", tmp_path / "plan.toml")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"agents": [{"relay": "ship"}]}, "must be one of the relays"),
        ({"relays": [{"name": "ship", "relay": "ship"}]}, "listed before"),
        ({"relays": [{"name": "agent-1"}]}, "a name of its own"),
        ({"relays": [{"name": "ship"}], "settings": {"aggregation": {"secure": True}}}, "secure"),
    ],
)
def test_relays_that_cannot_be_are_refused(fields, complaint):
    plan = {"days": 1, "model": {"parameters": 9}, "agents": [{}]} | fields
    with pytest.raises(BadInput, match=complaint):
        validated(Scenario, plan, "plan")
