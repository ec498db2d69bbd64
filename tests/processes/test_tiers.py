from contextlib import ExitStack

import numpy as np
from safetensors.numpy import load_file

from edge_agent.demo.cast import Process
from edge_agent.demo.radio import LOOPBACK
from edge_agent.node import windows
from edge_agent.steering import change_setting
from scheduler.windows import Always, Radio
from tests.processes.field import command, listening
from tests.support import Bench, accuracy, rows, slots, wait_for, weights


def test_platforms_a_relay_and_a_top_hub_improve_a_model(tmp_path):
    bench = Bench(tmp_path, real_time=True, training={"min_interval": "1h"})
    top, relay = bench.hub, bench.home("relay")
    with ExitStack() as cleanup:

        def start(home):
            daemon = Process(home)
            cleanup.callback(daemon.stop)
            return listening(daemon)

        top_address = start(top)
        command(relay, "hub", "init", "--recipe", bench.recipe, "--listen", f"{LOOPBACK}:0")
        # Started as a plain hub, so it must become a relay while it runs.
        relay_address = start(relay)
        command(relay, "init", "--name", "ship", "--out", tmp_path / "ship.request")
        command(
            top, "hub", "enroll", tmp_path / "ship.request", "--out", tmp_path, "--speaks-for", 2
        )
        command(
            relay, "join", tmp_path / "ship.grant", "--recipe", bench.recipe, "--hub", top_address
        )

        agents = [bench.agent(name, records=600, hub=relay) for name in ("truck", "boat")]
        before = accuracy(load_file(agents[0].paths.deployed))
        for agent in agents:
            change_setting(agent, "link.listen", f"{LOOPBACK}:0")
            with agent.write() as tx:
                windows.add(tx, [(Always(), Radio(64_000, hub=relay_address))])
            start(agent)

        wait_for(
            lambda: all(rows(agent, "outbox", kind="update", state="delivered") for agent in agents)
        )
        assert "answers its agents, but cannot call its hub" in command(relay, "status")
        assert rows(top, "peers")[0].last_contact_at is None

        command(relay, "window", "add", "--always", "--rate", "64kbit")
        for agent in agents:
            wait_for(lambda agent=agent: slots(agent)["deployed"] == 1)
            wait_for(lambda agent=agent: rows(agent, "outbox", kind="update", state="counted"))
            assert np.array_equal(weights(agent, "deployed"), weights(top))
        (summed,) = rows(top, "updates")
        assert (summed.agents, summed.records) == (2, 1200)
        command(agents[0], "model", "export", tmp_path / "model.safetensors")
        after = accuracy(load_file(tmp_path / "model.safetensors"))
        assert after > max(0.9, before + 0.3)
