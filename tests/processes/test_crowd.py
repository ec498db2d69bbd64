from contextlib import ExitStack

from edge_agent.demo.cast import Process
from edge_agent.hub import enrol
from tests.processes.crowd import Crowd
from tests.processes.field import command
from tests.support import Bench, recipe_of, rows, wait_for

AGENTS = 30


def test_a_crowd_that_calls_at_once_makes_one_round_and_each_agent_gets_its_model(tmp_path):
    recipe = recipe_of("nn.Linear(1000, 50)")
    hub = Bench(tmp_path, recipe, real_time=True, aggregation={"buffer": AGENTS}).hub
    with ExitStack() as cleanup:
        crowd, daemon = Crowd(AGENTS, tmp_path), Process(hub)
        cleanup.callback(crowd.close)
        cleanup.callback(daemon.stop)
        enrol.enrol(hub, [agent.request for agent in crowd.agents], tmp_path)
        daemon.start()
        wait_for(lambda: daemon.check() or hub.paths.ring(peek=True))
        port = command(hub, "status", "--json")["port"]
        for agent in crowd.agents:
            agent.join()
            agent.announce()
            agent.contribute()
            crowd.call(agent, port, 256_000)
        crowd.run(until=lambda: len(rows(hub, "members", held_version=1)) == AGENTS)

    assert [agent.checked_version() for agent in crowd.agents] == [1] * AGENTS
    for agent in crowd.agents:
        assert [model.outcomes for model in agent.models] == [[(1, "counted", 1)]]
    seen = command(hub, "hub", "status", "--json")["agents"]
    assert [(each["updates_received"], each["updates_counted"]) for each in seen] == [
        (1, 1)
    ] * AGENTS
    assert all(each["last_contact"] and each["next_window"] for each in seen)
