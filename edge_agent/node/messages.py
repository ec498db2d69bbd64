"""What each kind of bundle holds. A body is the CBOR array of its fields, in this order."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, get_args

import cbor2
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from edge_agent.codec import cbor
from edge_agent.errors import BadInput
from edge_agent.tiers import Tier
from scheduler.times import EARLIEST
from scheduler.units import DAY
from transport.contact import MAX_DATAGRAM_BYTES, MIN_DATAGRAM_BYTES
from transport.errors import NewerFormatError
from transport.lineage import LONGEST_LINEAGE_BYTES

SHORT_HASH_BYTES = 8
LARGEST_WHOLE = 2**53 - 1
MOST_SEATS = 31
MOST_RECEIPTS = 1024
MOST_PERIODS = 1000
SHORTEST_PERIOD_SECONDS = 1e-4
MOST_REPEATS_A_DAY = 20_000
_RADIOS_AT_FULL_PACE = 5  # Planning goes over the occurrences once for each radio.
LONGEST_REASON = 1000

Whole = Annotated[int, Field(ge=0, le=LARGEST_WHOLE)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
Digest = Annotated[bytes, Field(min_length=32, max_length=32)]
Short = Annotated[bytes, Field(max_length=256)]  # a hash, key or signature, which is often stored
Keys = Annotated[bytes, Field(max_length=LONGEST_LINEAGE_BYTES)]
# Without this, each bad item of a long list would be described, at a kilobyte or so apiece.
FAIL_FAST = Field(fail_fast=True)
_BySeat = Field(max_length=MOST_SEATS)
_Envelope = Annotated[bytes, Field(max_length=2048)]
_Reason = Annotated[str, AfterValidator(lambda reason: reason[:LONGEST_REASON])]
_Seconds = Annotated[float, Field(le=1e11)]  # two of them still add up to a date


class NewerMessage(BadInput, NewerFormatError):
    """Releases add kinds of message, and fields at the end of one."""


class Manifest(NamedTuple):
    """The hub's word that `digest` is this version. `parent` begins its predecessor's digest."""

    number: Whole
    digest: Short
    parent: Short
    signature: Short


class Relayed(NamedTuple):
    """How many agents a sum holds, and the size of the active fleet that they are part of."""

    agents: Annotated[Whole, Field(ge=1)]
    fleet_agents: Annotated[Whole, Field(ge=1)]
    fleet_records: Annotated[Whole, Field(ge=1)]


class Confined(NamedTuple):
    """The payload is sealed to the guest key that begins so. `digest` is the plain update's."""

    key: Annotated[bytes, Field(min_length=1, max_length=32)]
    digest: Annotated[bytes, Field(min_length=SHORT_HASH_BYTES, max_length=SHORT_HASH_BYTES)]


class Masking(NamedTuple):
    """The payload is masked for the round with this digest. The lists go by seat."""

    round: Digest
    commitments: Annotated[list[Digest], _BySeat]
    signature: Short
    envelopes: Annotated[list[_Envelope], _BySeat]


class Update(NamedTuple):
    sequence: Whole
    parent: Short
    base_version: Whole
    base_digest: Short
    tier: Tier
    epsilon: Finite
    records: Whole
    runs_left: Whole
    step: Positive
    payload: bytes
    relayed: Relayed | None = None
    confined: Confined | None = None
    masking: Masking | None = None


class Outcome(NamedTuple):
    """`detail` is the version that an update went into, or the reason why it went into none."""

    sequence: Whole
    state: Literal["counted", "refused", "expired", "forked", "baseless"]
    detail: Whole | _Reason


class Model(NamedTuple):
    """A delta from version `start`, or a snapshot. The digest is recomputed, so it is not sent."""

    number: Whole
    parent: Short
    signature: Short
    start: Whole | None
    payload: bytes
    outcomes: Annotated[list[Outcome], FAIL_FAST]
    successions: Keys | None = None  # of the top hub's keys, since those that signed `start`


class Outcomes(NamedTuple):
    outcomes: Annotated[list[Outcome], FAIL_FAST]


class Report(NamedTuple):
    """The version that an agent holds, sent when a model did not fit it."""

    held: Manifest


class Period(NamedTuple):
    """A stretch of UTC seconds that may repeat. One with no start is always."""

    start: Annotated[_Seconds, Field(ge=EARLIEST)] | None
    length: Annotated[_Seconds, Field(ge=SHORTEST_PERIOD_SECONDS)] | None
    every: Annotated[_Seconds, Field(ge=1)] | None


class Opening(NamedTuple):
    period: Period
    rate_bps: Annotated[float, Field(ge=1e-6, le=1e19)]
    round_trip: Annotated[_Seconds, Field(gt=0)] | None
    datagram_bytes: Annotated[int, Field(ge=MIN_DATAGRAM_BYTES, le=MAX_DATAGRAM_BYTES)] | None
    byte_allowance: Whole | None


def repeats_a_day(entry: Opening | Period) -> float:
    every = (entry.period if isinstance(entry, Opening) else entry).every
    return DAY / every if every else 0.0


def is_sparse(entries: Sequence[Opening | Period]) -> bool:
    """A hub lists each occurrence as it plans, so one agent's could hold up the whole fleet."""
    radios = {each[1:] for each in entries if isinstance(each, Opening)}
    most = MOST_REPEATS_A_DAY * _RADIOS_AT_FULL_PACE // max(_RADIOS_AT_FULL_PACE, len(radios))
    return sum(map(repeats_a_day, entries)) <= most


def _sparse(entries: list[Opening | Period]) -> list[Opening | Period]:
    if not is_sparse(entries):
        raise ValueError("it repeats too many times a day")
    return entries


class Schedule(NamedTuple):
    serial: Whole
    windows: Annotated[list[Opening], Field(max_length=MOST_PERIODS), AfterValidator(_sparse)]
    silences: Annotated[list[Period], Field(max_length=MOST_PERIODS), AfterValidator(_sparse)]


class Policy(NamedTuple):
    """The fleet's settings. An agent ignores the ceilings in it."""

    serial: Whole
    settings: dict[str, dict[str, Any]]


class Evidence(NamedTuple):
    """A hub's guest key and the evidence for it. Both are empty once it stops running attested."""

    serial: Whole
    key: Short
    evidence: bytes


class Offer(NamedTuple):
    """An update waits to be masked, and `runs_left` counts it.

    `upload_seconds` is how long it takes to leave, and None for an agent that has only a courier.
    """

    last_sequence: Whole
    records: Annotated[Whole, Field(ge=1)]
    runs_left: Whole
    upload_seconds: Annotated[Finite, Field(ge=0)] | None


class Seat(NamedTuple):
    """A member's keys, and the enrolment key's word for the first of them."""

    lineage: Keys
    voucher: Short


class Descriptor(NamedTuple):
    """A secure round. Its threshold is not here, because each member works that out for itself."""

    number: Whole
    nonce: Short
    roster: Annotated[list[Seat], _BySeat]
    bits: Annotated[int, Field(ge=2, le=16)]
    step: Annotated[float, Field(ge=1e-12, le=1e6)]
    usual_records: Annotated[Whole, Field(ge=1)] | None
    model: Whole
    model_digest: Short
    oldest_base: Whole
    training: Short  # the digest of the settings that every update in it was made under


class Invitation(NamedTuple):
    """`lasts` is in seconds from its arrival, so no common clock is needed."""

    descriptor: Descriptor
    lasts: Finite


class Witness(NamedTuple):
    """Proof that a seat uploaded, with its envelope for one recipient."""

    seat: Whole
    summary: Digest
    signature: Short
    envelope: _Envelope


class Roll(NamedTuple):
    """Who uploaded. It asks for shares, and each member decides from it which ones."""

    descriptor: Descriptor
    witnesses: Annotated[list[Witness], _BySeat]


class Shares(NamedTuple):
    round: Digest
    released: Annotated[list[Annotated[bytes, Field(max_length=32 * MOST_SEATS)]], _BySeat]


class Receipt(NamedTuple):
    """For a courier. On a link, receipts are part of the protocol."""

    bundle_ids: Annotated[list[Short], Field(max_length=MOST_RECEIPTS)]


_Secure = Offer | Invitation | Roll | Shares
Message = Update | Model | Outcomes | Report | Schedule | Policy | Evidence | Receipt | _Secure
KINDS: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in get_args(Message)}


def kind_of(message: Message) -> str:
    return type(message).__name__.lower()


def encode(body: tuple[Any, ...]) -> bytes:
    """Unused optional last fields are left off: an update's hash and older readers rely on it."""
    required = len(body) - len(getattr(body, "_field_defaults", ()))
    while len(body) > required and body[-1] is None:
        body = body[:-1]
    return cbor2.dumps(body, canonical=True)


def decode[Body](shape: type[Body], data: bytes, most_items: int = cbor.MOST_ITEMS) -> Body:
    name = shape.__name__.lower()
    try:
        fields = cbor.loads(data, most_items)
        body: Body = _adapter(shape).validate_python(fields)  # type: ignore[arg-type]
    except BadInput as fault:
        cause = str(fault)
    except ValidationError as faults:
        if isinstance(fields, list) and len(fields) > len(shape.__annotations__):
            raise NewerMessage(
                f"it has more fields than any {name} known here: upgrade edge-agent"
            ) from None
        cause = faults.errors(include_input=False)[0]["msg"].removeprefix("Value error, ")
    else:
        return body
    raise BadInput(f"it is not a well-formed {name} ({cause})")


def decode_kind(kind: str, data: bytes) -> Message:
    if kind not in KINDS:
        raise NewerMessage(f"its kind, {kind!r}, is unknown here: upgrade edge-agent")
    return decode(KINDS[kind], data)


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
