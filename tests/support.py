"""A real hub and agents in this process, on a clock that the test moves."""

import itertools
import time

import numpy as np

from edge_agent.agent import enrol as agent_enrol
from edge_agent.agent import planner
from edge_agent.codec import uplink
from edge_agent.hub import enrol as hub_enrol
from edge_agent.node import courier, messages, versions
from edge_agent.node.clocks import system_clock
from edge_agent.node.home import Home
from edge_agent.privacy import ledger
from edge_agent.relay import enrol as relay_enrol
from edge_agent.roles import role_of
from edge_agent.tiers import Tier
from edge_agent.worker import due, recipes, runs
from scheduler.clock import Instant
from store import models, schema

RECIPE = """
from torch import nn
CLASSES = ["cat", "dog", "owl"]
def build_model():
    return nn.Linear(8, 3)
"""


def recipe_of(model, *more):
    return "\n".join(
        ["import torch", "from torch import nn", f"def build_model(): return {model}", *more]
    )


def blobs(count, seed=0, features=8):
    """Three well-separated classes."""
    generator = np.random.default_rng(seed)
    y = generator.integers(3, size=count)
    return (2 * np.eye(3, features)[y] + generator.normal(0, 0.5, (count, features))).astype(
        "f4"
    ), y


def accuracy(tensors):
    """Of the usual recipe's model, on records that no agent has."""
    x, y = blobs(1000, seed=10**6)
    return ((x @ tensors["weight"].T + tensors["bias"]).argmax(axis=1) == y).mean()


class FakeClock:
    def __init__(self):
        self.wall, self.uptime, self.boot = 1_800_000_000.0, 1000.0, 0

    def __call__(self):
        return Instant(self.wall, self.uptime, str(self.boot))

    def advance(self, seconds):
        self.wall += seconds
        self.uptime += seconds

    def reboot(self, off_for=0.0):
        self.wall, self.uptime, self.boot = self.wall + off_for, 0.0, self.boot + 1


class Bench:
    def __init__(self, folder, recipe=RECIPE, *, real_time=False, holdout=None, **settings):
        self.folder, self._names = folder, itertools.count()
        self.clock = system_clock if real_time else FakeClock()
        folder.mkdir(exist_ok=True)
        self.recipe = folder / "recipe.py"
        self.recipe.write_text(recipe)
        self.hub = self.home("hub")
        if holdout:
            np.savez(folder / "holdout.npz", x=holdout[0], y=holdout[1])
        self._holdout = holdout and folder / "holdout.npz"
        self._found(self.hub, settings)

    def _found(self, home, settings):
        settings = {"link": {"listen": "127.0.0.1:0"}} | settings
        secure = settings.get("aggregation", {}).get("secure")
        self.authority = self.folder / "authority.key" if secure else None
        recipes.found(home, self.recipe, settings, self._holdout, authority=self.authority)

    def home(self, name):
        return Home(self.folder / name, self.clock, durable=False)

    def agent(self, name="truck", records=0, tier=Tier.UNCLASSIFIED, hub=None):
        home = self.home(name)
        agent_enrol.init(home, name, self.folder / f"{name}.request")
        self.enrol(home, hub)
        if records:
            self.add(home, *blobs(records, seed=next(self._names)), tier)
        return home

    def relay(self, name="relay", speaks_for=100, hub=None, **settings):
        home = self.home(name)
        self._found(home, settings)
        relay_enrol.init(home, name, self.folder / f"{name}.request")
        self.enrol(home, hub, speaks_for)
        return home

    def enrol(self, home, hub=None, speaks_for=None):
        name = home.paths.folder.name
        request = self.folder / f"{name}.request"
        hub_enrol.enrol(hub or self.hub, [request], self.folder, self.authority, speaks_for)
        recipes.join(home, self.folder / f"{name}.grant", self.recipe)

    def add(self, home, x, y, tier=Tier.UNCLASSIFIED):
        path = self.folder / f"data-{next(self._names)}.npz"
        np.savez(path, x=x, y=y)
        return add_file(home, path, tier)

    def carry(self, sender, recipient):
        stick = self.folder / f"stick-{next(self._names)}"
        courier.export(sender, role_of(sender), stick)
        return courier.take_in(recipient, role_of(recipient), stick)

    def aggregate(self, forced=True):
        return due.aggregate(self.hub, lambda: recipes.learner_of(self.hub), forced=forced)

    def round(self, *agents):
        for agent in agents:
            train(agent)
            self.carry(agent, self.hub)
        version = self.aggregate()
        for agent in agents:
            self.carry(self.hub, agent)
            settle(agent)
        return version


def add_file(home, path, tier=Tier.UNCLASSIFIED, label=None):
    return recipes.add_data(home, recipes.learner_of(home), path, tier, label)


def start_training(home, planned=False):
    return runs.train(home, lambda: recipes.learner_of(home), planned=planned)


def train(home, planned=False):
    return runs.to_the_end(start_training(home, planned))


def settle(home):
    due.settle(home, lambda: recipes.learner_of(home))


def plan(home):
    """Seconds until the next planned run."""
    orders = home.orders.read().orders
    with home.read() as tx:
        return planner.plan(home, tx, orders).start - orders.anchor.wall


def rows(home, table, **where):
    with home.read() as tx:
        return tx.all(getattr(schema, table), **where)


def statement(home):
    with home.read() as tx:
        return ledger.statement(tx, home.settings(tx).privacy)


def changes_received(hub):
    """The updates that wait at a hub, as it reads them off the wire, oldest first."""
    count, waiting = len(weights(hub)), rows(hub, "updates", state="buffered")
    with hub.read() as tx:
        bodies = [messages.decode(messages.Update, tx.blob(row.blob_id)) for row in waiting]
    bodies.sort(key=lambda body: body.sequence)
    return [uplink.restore(body.step, body.payload, count) for body in bodies]


def slots(home):
    with home.read() as tx:
        return models.numbers(tx)


def weights(home, slot="global"):
    with home.read() as tx:
        version = tx.get(schema.versions, number=models.numbers(tx)[slot])
        return versions.load(tx, version).weights()


def wait_for(condition, seconds=120):
    """A bound on a hang, not a measure of speed."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
