"""Daemons hold no more after many contacts than after a few. contacts.py says what one is."""

import os
from collections import Counter
from contextlib import ExitStack
from statistics import median

import pytest

from tests.processes.contacts import Pair, Usage
from tests.support import rows

SAMPLES = 20
WARM_UP = 9  # samples, during which bounded caches fill
MOST_GROWTH = {"own_kb": 1000, "descriptors": 0, "threads": 0, "children": 0, "files": 0}
# The rows and log entries that docs/reliability.md bounds, and the versions that are kept.
HOME_KB_PER_CONTACT, HOME_KB_PER_ROUND = 0.3, 60

# Python runs this as each daemon starts. The hub leaks for a bundle, and the agent for a receipt.
LEAK = """
import os, subprocess, threading
from edge_agent.node.post import StorePost

kept = []
def leaking(method):
    def leak(self, *arguments):
        kept.append(({}))
        return method(self, *arguments)
    return leak
StorePost.deliver = leaking(StorePost.deliver)
StorePost.acknowledged = leaking(StorePost.acknowledged)
"""
EVERYTHING = """
    os.urandom(200_000),
    os.open(os.devnull, os.O_RDONLY),
    threading.Thread(target=threading.Event().wait, daemon=True).start(),
    os.posix_spawnp("true", ["true"], os.environ),
    (self._home.paths.work / str(len(kept))).write_bytes(bytes(20_000)),
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    def pair(leak=None):
        if leak:
            (tmp_path / "sitecustomize.py").write_text(LEAK.format(leak))
            monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return Pair(tmp_path, cleanup)

    with ExitStack() as cleanup:
        yield pair


def endure(pair, contacts, rounds):
    """Returns what grew, for each daemon."""
    samples, rounds_at = [], {contacts * n // rounds for n in range(rounds)}
    print("contacts daemon", *Usage._fields)
    while pair.contacts < contacts:
        pair.round() if pair.contacts in rounds_at else pair.contact()
        if pair.contacts * SAMPLES >= contacts * (len(samples) + 1):
            samples.append(pair.usage())
            for name, usage in samples[-1].items():
                print(pair.contacts, name, *usage, flush=True)

    arrived = Counter(row.kind for home in (pair.hub, pair.agent) for row in rows(home, "inbox"))
    print(f"{pair.contacts} contacts from {len(pair.source_ports)} ports,", end=" ")
    print(f"{pair.silences} silences, {pair.datagrams} datagrams, bundles: {dict(arrived)}")
    assert (arrived["schedule"], arrived["update"], arrived["model"]) == (contacts, rounds, rounds)
    measured = 1 - WARM_UP / SAMPLES
    home_kb = measured * (HOME_KB_PER_CONTACT * contacts + HOME_KB_PER_ROUND * rounds) + 50
    return {
        name: grown([each[name] for each in samples[WARM_UP - 1 :]], home_kb)
        for name in pair.daemons
    }


def grown(samples, home_kb):
    """Each end is the middle of three samples, since one may catch a file open."""
    first, last = (
        Usage(*map(median, zip(*end, strict=True))) for end in (samples[:3], samples[-3:])
    )
    limits = MOST_GROWTH | {"home_kb": home_kb}
    return {key for key, most in limits.items() if getattr(last, key) - getattr(first, key) > most}


@pytest.mark.parametrize(
    ("contacts", "rounds"), [(60, 1), pytest.param(10_000, 25, marks=pytest.mark.long)]
)
def test_memory_and_open_files_stay_flat(start, contacts, rounds):
    assert endure(start(), contacts, rounds) == {"hub": set(), "agent": set()}


@pytest.mark.parametrize(
    ("leak", "contacts", "found"),
    [
        pytest.param(EVERYTHING, 20, {*MOST_GROWTH, "home_kb"}, id="everything"),
        pytest.param("os.urandom(1000)", 3000, {"own_kb"}, id="1 kB", marks=pytest.mark.long),
    ],
)
def test_a_planted_leak_is_found(start, leak, contacts, found):
    assert endure(start(leak), contacts, rounds=0) == {"hub": found, "agent": found}
