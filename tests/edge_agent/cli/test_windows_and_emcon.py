from dataclasses import replace
from datetime import datetime

import pytest

from edge_agent.node import messages
from scheduler.emcon import NAMED_KINDS, RESTRICTED
from tests.support import rows, train


def test_every_waiting_bundle_says_why(cli, agent):
    def reasons():
        return [row["reason"] for row in cli(agent, "outbox", "list", "--json")]

    train(agent)
    assert reasons() == ["no window is set"]
    cli(agent, "window", "add", "--start", "+3h", "--end", "+4h", "--rate", "2400bit")
    assert reasons() == ["the next window opens in 3h"]
    cli(agent, "window", "add", "--always", "--rate", "2400bit")
    assert reasons() == ["the daemon is not running"]
    cli(agent, "emcon", "set", "restricted", "--kinds", "report")
    assert reasons() == ["EMCON restricted lets no update go"]
    cli(agent, "outbox", "hold", "1")
    assert reasons() == ["held by the operator"]
    cli(agent, "outbox", "release", "1")
    cli(agent, "emcon", "set", "SILENT")
    assert reasons() == ["EMCON is silent"]
    cli(agent, "outbox", "drop", "1")
    assert reasons() == []
    assert cli(agent, "outbox", "show", "1", "--json")["state"] == "dropped"


def test_the_plan_says_which_window_carries_a_bundle(cli, agent):
    train(agent)
    cli(
        agent,
        "window",
        "add",
        "--start",
        "+1h",
        "--end",
        "+70m",
        "--every",
        "2h",
        "--rate",
        "2400bit",
        "--allowance",
        "250",
    )
    cli(agent, "emcon", "set", "silent", "--for", "2h")
    plan = cli(agent, "plan", "--json")
    first = datetime.fromisoformat(plan["windows"][0]["start"]) - datetime.fromisoformat(
        plan["from"]
    )
    assert round(first.total_seconds() / 3600) == 3
    carried = [window["bundles"] for window in plan["windows"][:3]]
    assert carried == [[{"id": 1, "finishes": False}], [{"id": 1, "finishes": True}], []]
    assert max(map(len, cli(agent, "plan").splitlines())) <= 80


def test_a_unit_s_own_level_names(cli, agent, tmp_path):
    (tmp_path / "levels.toml").write_text(
        '[levels]\nAlpha = "Silent"\nbravo = { means = "restricted", bytes_per_hour = "2kB" }'
    )
    cli(agent, "emcon", "policy", tmp_path / "levels.toml")
    cli(agent, "emcon", "set", "BRAVO")
    assert cli(agent, "emcon", "show", "--json")["bytes_per_hour"] == 2000
    cli(agent, "emcon", "set", "alpha", "--for", "1h")
    assert "still Alpha" in cli(agent, "emcon", "set", "open")
    assert cli(agent, "status", "--json")["emcon"] == "silent"
    (tmp_path / "levels.toml").write_text('[levels]\nsilent = "open"')
    assert "cannot be made to mean" in cli(
        agent, "emcon", "policy", tmp_path / "levels.toml", status=2
    )


def test_windows_are_imported_once_and_listed_cut_to_a_past_range(cli, agent, tmp_path):
    (tmp_path / "w.csv").write_text("Start;End\n020200ZJAN20;2020-01-02 02:20\n")
    assert "--rate" in cli(agent, "window", "import", tmp_path / "w.csv", status=2)
    for said in ("Added window 1", "there already"):
        assert said in cli(agent, "window", "import", tmp_path / "w.csv", "--rate", "9.6kbit")
    (window,) = cli(
        agent, "window", "list", "--from", "2020-01-02T02:10Z", "--to", "2020-01-03", "--json"
    )
    assert (window["start"], window["end"], window["rate_bps"]) == (
        "2020-01-02T02:10:00Z",
        "2020-01-02T02:20:00Z",
        9600,
    )


def test_satellite_windows_follow_the_platform_and_old_elements_are_flagged(cli, agent, cases):
    def starts():
        listed = cli(
            agent, "window", "list", "--from", "2024-05-10", "--to", "2024-05-11", "--json"
        )
        return [window["start"] for window in listed]

    file = cases / "windows" / "stations.tle"
    assert "warning" in cli(
        agent, "window", "satellite", file, "--sat", "25544", "--site=40,-83", "--rate", "2400bit"
    )
    before = starts()
    cli(agent, "window", "site", "-33.9,151.2")
    assert before
    assert starts() not in ([], before)


def test_status_says_when_the_emcon_command_has_failed(cli, agent):
    def warned():
        return any("emcon.command" in each for each in cli(agent, "status", "--json")["warnings"])

    for command, fails in (("exit 4", True), ("true", False)):
        cli(agent, "config", "set", "emcon.command", command)
        assert ("exit status 4" in cli(agent, "emcon", "set", "silent")) == warned() == fails


def test_a_window_that_silence_will_swallow_is_not_promised(cli, agent):
    cli(
        agent,
        "window",
        "add",
        "--start",
        "+2h",
        "--end",
        "+3h",
        "--every",
        "10h",
        "--rate",
        "2400bit",
    )
    cli(agent, "emcon", "set", "silent", "--from", "+1h", "--for", "4h")
    assert cli(agent, "status", "--json")["why_not"] == "the next window opens in 12h"
    assert "1 timed order" in cli(agent, "emcon", "set", "open")


def test_newer_elements_replace_a_satellite_s_old_ones(cli, agent, cases):
    def add(name, mask):
        options = "--sat", "25544", "--site=40,-83", "--rate", "2400bit", "--mask", mask
        return cli(agent, "window", "satellite", cases / "windows" / name, *options)

    add("iss_3line.tle", 10)
    add("iss_3line.tle", 30)
    assert "in place of window 1." in add("stations.tle", 10)
    assert [row.id for row in rows(agent, "windows")] == [2, 3]


OFTEN = "window add --start +1h --end +1h1s --every"


@pytest.mark.parametrize(
    ("commands", "windows", "silences"),
    [
        ([f"{OFTEN} 5s --rate 2400bit", f"{OFTEN} 6s --rate 2400bit"], 2, 0),
        ([f"{OFTEN} 30s --rate {n}kbit" for n in range(1, 8)], 6, 0),
        ([f"emcon set silent --from +1h{n}s --for 1s --every 1m" for n in range(15)], 1, 13),
        (["emcon set silent --from +1h --for 0.01ms --every 1m"], 1, 1),
        (["window add --always --rate 1Mbit --allowance 100000TB"], 2, 0),
    ],
)
def test_a_hub_takes_whatever_schedule_its_agent_makes(
    bench, cli, agent, commands, windows, silences
):
    for command in ["window add --daily 02:00-02:20 --rate 9.6kbit", *commands]:
        cli(agent, *command.split())
    assert bench.carry(agent, bench.hub).faults == []
    _, told_windows, told_silences = rows(bench.hub, "members")[0].schedule
    assert (len(told_windows), len(told_silences)) == (windows, silences)
    assert told_windows[0][0] == [7200, 1200, 86400]


def test_a_repeating_order_that_begins_days_from_now_shows_when(cli, agent):
    when = "--from", "2900-01-01T02:00Z", "--for", "1h", "--every", "4h"
    cli(agent, "emcon", "set", "silent", *when)
    (order,) = cli(agent, "emcon", "show", "--json")["orders"]
    assert (order["start"], order["end"]) == ("2900-01-01T02:00:00Z", "2900-01-01T03:00:00Z")


def test_every_kind_of_bundle_is_let_go_by_one_kind_that_a_level_can_name():
    levels = [replace(RESTRICTED, kinds=(kind,)) for kind in NAMED_KINDS]
    letting_go = {kind: sum(level.allows(kind) for level in levels) for kind in messages.KINDS}
    assert letting_go == dict.fromkeys(messages.KINDS, 1) | {"receipt": 0}
    assert set(NAMED_KINDS) <= messages.KINDS.keys()
