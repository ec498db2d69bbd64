"""Evidence made without `produce`, which would not pass on what these tests must see refused."""

import random

import pytest

from edge_agent import attestation
from edge_agent.attestation import tdx
from edge_agent.attestation.envelope import Envelope
from edge_agent.attestation.evidence import report_data
from edge_agent.errors import BadInput
from tests.attestation.forge import SnpChip

NOW = 1_800_000_000
DAY = 86_400
KEYS = b"the hub's keys"


def envelope(chip, made_at=NOW, vmpl=0, **collateral):
    report = chip.report(report_data(KEYS, made_at), vmpl)
    if isinstance(chip, SnpChip):
        return Envelope("sev-snp", made_at, report, chip.chain)
    return Envelope(
        "tdx", made_at, report[:-70], tdx.read_collateral(chip.collateral(**collateral))
    )


def check(chip, sent=None, now=NOW, binding=KEYS, **demands):
    sent = envelope(chip) if sent is None else sent
    evidence = sent.pack() if isinstance(sent, Envelope) else sent
    return attestation.check(evidence, binding, chip.demands(**demands), now)


def refused(why=None):
    return pytest.raises(BadInput, match=why)


def flips(data, places=None):
    """Copies of the data, each with one bit changed: in every byte, or in the bytes given."""
    chance = random.Random(len(data))
    for at in range(len(data)) if places is None else places:
        yield data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
