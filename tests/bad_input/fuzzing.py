"""Runs a target. It is a generator that sets itself up, and then yields attempts without end.

An attempt returns if its input was accepted, and may raise only an error meant for the user.
"""

import random
import time
from dataclasses import dataclass, field
from itertools import islice

from edge_agent.errors import Failure
from tests.bad_input import files, link, mail
from transport.errors import TransportError

TARGETS = {
    "datagrams": link.datagrams,
    "heralds": link.heralds,
    "key chains": link.key_chains,
    "bundles": link.bundles,
    "message bodies": mail.bodies,
    "requests": mail.requests,
    "grants": mail.grants,
    "codec": files.codec,
    "window tables": files.tables,
    "calendars": files.calendars,
    "orbital elements": files.elements,
    "record tables": files.record_tables,
    "arrays": files.arrays,
    "images": files.images,
}


@dataclass
class Totals:
    accepted: int = 0
    refused: int = 0
    faults: list[Exception] = field(default_factory=list)
    slowest: float = 0.0


def run(name, count, seed, folder):
    totals = Totals()
    for attempt in islice(TARGETS[name](random.Random(seed), folder), count):
        began = time.process_time()
        try:
            attempt()
            totals.accepted += 1
        except Failure, TransportError:
            totals.refused += 1
        except Exception as fault:
            totals.faults.append(fault)
        totals.slowest = max(totals.slowest, time.process_time() - began)
    return totals
