"""The size of a cohort, and how its members round and weigh their updates."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import cbor2

from edge_agent import rates
from edge_agent.codec.uplink import small_model_share
from edge_agent.node.messages import Descriptor
from edge_agent.secure.sharing import SEED_BYTES
from edge_agent.settings import Settings
from transport.bundle import HPKE_BYTES

_USUAL_BITS, _SMALL_MODEL_BITS = 5, 12
# The most whose sum fits the usual bits, at one step each way.
_LARGEST_COHORT = 2 ** (_USUAL_BITS - 1) - 1
_SMALL_UPLOAD_BITS = 1 << 15
_STEP_SHARE = 0.6
_TIMING_KEYS = ("min_interval", "on_new_model")
# The hub chooses the usual count, so it must not be able to weigh all members but one to nothing.
_LIGHTEST, _HEAVIEST = 0.5, 2.0


def bits(members: int, parameters: int) -> int:
    """A small model moves by many steps in a run, and its bits cost less than the key shares."""
    spare = min(_SMALL_MODEL_BITS, _SMALL_UPLOAD_BITS // parameters)
    return max(_USUAL_BITS, members.bit_length() + 1, spare)


def upload_bytes(members: int, parameters: int) -> int:
    """Its values, and for each seat a hash and an envelope of shares."""
    shares = members * (SEED_BYTES * (1 + members) + HPKE_BYTES)
    return parameters * bits(members, parameters) // 8 + shares


def largest_upload_bytes(smallest: int, parameters: int) -> int:
    return upload_bytes(largest_cohort(smallest), parameters)


def step(settings: Settings, parameters: int) -> float:
    """Masked values do not compress, so a step as coarse as a plain update's would save nothing."""
    multiple = _STEP_SHARE * settings.codec.uplink_step * small_model_share(parameters)
    return multiple * rates.planned_noise(settings, parameters)


def training_digest(policy: Mapping[str, Any]) -> bytes:
    """Of the settings that size an update. A hub could set them to nothing for all but one."""
    sizing = {key: value for key, value in policy["training"].items() if key not in _TIMING_KEYS}
    terms = [sizing, policy["privacy"]["runs_per_record"]]
    return hashlib.sha256(cbor2.dumps(terms, canonical=True)).digest()


def weight(records: int, descriptor: Descriptor) -> float:
    if descriptor.usual_records is None:
        return 1.0
    return min(_HEAVIEST, max(_LIGHTEST, records / descriptor.usual_records))


def largest_cohort(smallest: int) -> int:
    return int(max(_LARGEST_COHORT, 2 * smallest - 1))


def cohort_sizes(free: int, fleet: int, smallest: int) -> list[int]:
    """For the members that are in no round. They wait for company, or cohorts would only shrink."""
    largest = largest_cohort(smallest)
    usual = max(smallest, fleet // math.ceil(max(1, fleet) / largest))
    count = free // usual
    seated = min(free, count * largest)
    return [seated // count + (place < seated % count) for place in range(count)]
