import time
from contextlib import ExitStack

from safetensors.numpy import load_file

from edge_agent.demo.cast import Process
from edge_agent.demo.radio import LOOPBACK
from edge_agent.node import windows
from edge_agent.steering import change_setting, set_paused
from scheduler.windows import Radio, Repeating
from tests.processes.field import command, listening
from tests.support import Bench, accuracy, rows, slots, train, wait_for

TURN, AGENTS = 2.0, 8


def test_eight_agents_that_are_never_online_together_learn_although_two_drop_out(tmp_path):
    settings = {"aggregation": {"secure": True, "max_wait": "40s"}}
    bench = Bench(tmp_path, real_time=True, **settings)
    agents = [bench.agent(f"truck-{number}", records=400) for number in range(AGENTS)]
    before = accuracy(load_file(agents[0].paths.deployed))
    for agent in agents:
        train(agent)
        set_paused(agent, True)
    # One goes before it uploads, and one after.
    absent, leaver, *steady = agents
    daemons = {agent: Process(agent) for agent in (bench.hub, leaver, *steady)}
    with ExitStack() as cleanup:
        for daemon in daemons.values():
            cleanup.callback(daemon.stop)
        radio, start = (
            Radio(256_000, round_trip=0.02, hub=listening(daemons[bench.hub])),
            time.time(),
        )
        for turn, agent in enumerate(agents):
            change_setting(agent, "link.listen", f"{LOOPBACK}:0")
            # Only one of them needs a trial, which loads torch.
            change_setting(agent, "deploy.automatic", str(agent is steady[0]).lower())
            with agent.write() as tx:
                rule = Repeating(start + turn * TURN, 0.9 * TURN, AGENTS * TURN)
                windows.add(tx, [(rule, radio)])
            bench.carry(agent, bench.hub)
        bench.hub.paths.ring()
        for agent in (leaver, *steady):
            daemons[agent].start()

        wait_for(lambda: rows(leaver, "outbox", kind="update", state="delivered"))
        daemons[leaver].stop()
        wait_for(lambda: len(rows(bench.hub, "updates")) == AGENTS - 1)
        for restarted in (bench.hub, steady[1]):
            daemons[restarted].stop()
        change_setting(bench.hub, "link.listen", radio.hub)
        for restarted in (bench.hub, steady[1]):
            listening(daemons[restarted])
        assert "from 7 of 8 members and needs 6" in command(bench.hub, "hub", "status") or rows(
            bench.hub, "cohorts", phase="unmasking"
        )

        for agent in steady:
            wait_for(lambda agent=agent: rows(agent, "outbox", kind="update", state="counted"))
        wait_for(lambda: slots(steady[0])["deployed"] == 1)
    assert accuracy(load_file(steady[0].paths.deployed)) > max(0.9, before + 0.3)
    assert [update.counted_in for update in rows(bench.hub, "updates")] == [1] * (AGENTS - 1)
    assert "waits to be masked" in command(absent, "outbox", "list", "--json")[-1]["reason"]
    assert "Round 1 counted: it went into version 1" in command(bench.hub, "hub", "status")
