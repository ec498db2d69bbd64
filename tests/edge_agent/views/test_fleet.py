import sys

import pytest

from edge_agent.hub import enrol
from tests.edge_agent.views.seeding import add_agent, add_alert, add_fleet, add_versions
from tests.support import Bench, train


@pytest.fixture
def hub(tmp_path):
    return Bench(tmp_path, real_time=True).hub


def refused(reason, state="refused"):
    return {"state": state, "reason": reason}


def test_real_updates_are_shown_as_counted_buffered_or_refused_with_their_measures(cli, tmp_path):
    bench = Bench(tmp_path, real_time=True)
    kept, lost = bench.agent("kept", records=200), bench.agent("lost", records=200)
    bench.round(kept, lost)
    for agent in (kept, lost):
        train(agent)
        bench.carry(agent, bench.hub)
    enrol.revoke(bench.hub, "lost")

    kept, lost = cli(bench.hub, "hub", "status", "--json")["agents"]
    tallies = [f"updates_{state}" for state in ("received", "counted", "buffered", "refused")]
    assert [[agent[key] for key in tallies] for agent in (kept, lost)] == [
        [2, 1, 1, 0],
        [2, 1, 0, 1],
    ]
    assert (kept["refusals"], lost["refusals"]) == ([], ["its agent was revoked"])
    assert [update["state"] for update in kept["updates"]] == ["counted", "buffered"]
    assert kept["updates"][0]["norm"] > 0
    assert kept["runs_left"] == 58


def test_json_has_recent_measures_distrust_classes_and_alerts(cli, hub):
    measured = [{"norm": n, "variance": n / 10, "cosine": None, "effect": -n} for n in range(30)]
    odd = add_agent(hub, "odd", measured, suspicion=1.5, distrusted_at=1_800_000_000)
    add_agent(hub, "plain")
    add_versions(hub, [0.1, 0.7], classes=lambda number: [["cat", 5, number / 2]])
    add_alert(hub, "distrusted", "odd is distrusted", odd)
    add_alert(hub, "withheld", "a candidate was withheld")

    status = cli(hub, "hub", "status", "--json")
    odd, plain = status["agents"]
    assert [(each["norm"], each["effect"]) for each in odd["updates"]] == [
        (n, -n) for n in range(25, 30)
    ]
    assert (odd["suspicion"], odd["distrusted_since"]) == (1.5, "2027-01-15T08:00:00Z")
    assert (plain["suspicion"], plain["distrusted_since"], plain["updates"]) == (0, None, [])
    assert status["classes"] == [{"name": "cat", "records": 5, "score": 0.5}]
    alerts = [(alert["kind"], alert["agent"]) for alert in status["alerts"]]
    assert alerts == [("withheld", None), ("distrusted", "odd")]

    alone = cli(hub, "hub", "status", "ODD", "--json")
    assert [len(agent["updates"]) for agent in alone["agents"]] == [15]
    assert [alert["agent"] for alert in alone["alerts"]] == ["odd"]
    assert "no agent is named 'nobody'" in cli(hub, "hub", "status", "nobody", status=2)


def test_each_reason_is_listed_once_and_the_latest_last(cli, hub):
    add_agent(hub, "truck", [refused("a"), {}, refused("b", "expired"), refused("a")])
    (agent,) = cli(hub, "hub", "status", "--json")["agents"]
    assert (agent["refusals"], agent["updates_refused"], agent["updates_counted"]) == (
        ["b", "a"],
        3,
        1,
    )


def test_reasons_that_do_not_fit_are_one_command_away(cli, hub):
    for number in range(7):
        add_agent(hub, f"truck-{number}", [refused(f"reason {number}")] * (7 - number))
    text = cli(hub, "hub", "status")
    assert "truck-4: last refusal: reason 4" in text
    assert "reason 5" not in text
    assert "2 more agents" in text
    assert "refused: reason 6" in cli(hub, "hub", "status", "truck-6")


def test_a_small_fleet_fits_one_screen_and_cannot_steer_it(cli, hub, monkeypatch):
    add_fleet(hub, 8, days=5)
    name = "a-name-that-is-all-of-forty-letters-long"
    add_agent(hub, name)
    add_alert(hub, "withheld", "the class \x1b[2Jcat is missed far more often than before, " * 2)
    assert f"\n{name}  " in cli(hub, "hub", "status")

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = cli(hub, "hub", "status")
    assert max(map(len, text.splitlines())) < 80
    assert len(text.splitlines()) <= 24
    assert "truck-1: distrusted since" in text
    assert "the class ?[2Jcat" in text


def test_a_window_beyond_the_calendar_does_not_blind_the_hub(cli, hub, tmp_path):
    for name, period in [("endless", [0, 1e300, None]), ("far", [1e13, 60, None])]:
        add_agent(hub, name, schedule=[1, [[period, 9600, None, None, None]], []])
    endless, far = cli(hub, "hub", "status", "--json")["agents"]
    assert (endless["next_window"]["end"], far["next_window"]) == (None, None)
    cli(hub, "hub", "report", "--out", tmp_path / "fleet.html")
