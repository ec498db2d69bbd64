from tests.edge_agent.relay.steps import outcomes, pass_down, pass_up, send
from tests.support import rows


def test_a_relay_says_where_its_updates_are(bench, relay, cli):
    agent = bench.agent(hub=relay)
    send(bench, agent, relay)
    shown = cli(relay, "status", "--json")
    assert (shown["role"], shown["why_not"]) == ("relay", "no window is set")
    assert shown["relay"]["top_fingerprint"] == bench.hub.identity.public.fingerprint
    assert any("No uplink window" in warning for warning in shown["warnings"])
    assert "1 update collected" in cli(relay, "outbox", "list")
    assert [each["name"] for each in cli(relay, "hub", "status", "--json")["agents"]] == ["truck"]

    assert cli(relay, "hub", "aggregate", "--json") == {"published": None, "queued": [1]}
    (waiting,) = cli(relay, "outbox", "list", "--json")
    assert (waiting["kind"], waiting["to"], waiting["reason"]) == (
        "update",
        "hub",
        "no window is set",
    )
    assert "1 summed and awaiting an outcome" in cli(relay, "status")
    assert cli(relay, "doctor", "--json")["ok"]
    assert "only the top hub" in cli(relay, "hub", "rollback", 0, status=3)

    for _ in range(2):
        send(bench, agent, relay)
        pass_up(bench, relay)
    assert "still in the outbox" in cli(relay, "hub", "aggregate", status=3)


def test_a_courier_takes_what_the_relay_has_collected(bench, relay, cli, tmp_path):
    agent, _ = bench.agent(hub=relay), bench.agent("absent", hub=relay)
    send(bench, agent, relay)
    assert "1 update" in cli(relay, "courier", "export", tmp_path / "stick")
    cli(bench.hub, "courier", "import", tmp_path / "stick")
    pass_down(bench, relay, agent)
    assert outcomes(agent) == [("counted", "it went into version 1")]


def test_the_top_is_told_when_a_relay_has_more_agents_than_it_counts_for(bench, cli):
    relay = bench.relay(speaks_for=None)
    for name in "ab":
        send(bench, bench.agent(name, hub=relay), relay)
    pass_up(bench, relay)
    assert "reports 2 agents, and counts for 1" in cli(bench.hub, "status")
    enroll = "hub", "enroll", "--out", bench.folder
    cli(bench.hub, *enroll, bench.folder / "relay.request", "--speaks-for", 5)
    assert "up to 5 agents" in cli(bench.hub, *enroll, bench.folder / "relay.request")
    assert "reports" not in cli(bench.hub, "status")
    cli(bench.hub, *enroll, bench.folder / "a.request", "--speaks-for", 5, status=2)
    assert len(rows(bench.hub, "members")) == 1
