from datetime import datetime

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
