"""What each kind of bundle holds. A body is the CBOR array of its fields, in this order."""

from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args

import cbor2
from pydantic import Field, TypeAdapter, ValidationError

from edge_agent.errors import BadInput
from edge_agent.tiers import Tier

SHORT_HASH_BYTES = 8
LARGEST_WHOLE = 2**53 - 1
MOST_SEATS = 31

Whole = Annotated[int, Field(ge=0, le=LARGEST_WHOLE)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
Digest = Annotated[bytes, Field(min_length=32, max_length=32)]
_BySeat = Field(max_length=MOST_SEATS)
Body = TypeVar("Body")


class Manifest(NamedTuple):
    """The hub's word that `digest` is this version. `parent` begins its predecessor's digest."""

    number: Whole
    digest: bytes
    parent: bytes
    signature: bytes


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
    signature: bytes
    envelopes: Annotated[list[bytes], _BySeat]


class Update(NamedTuple):
    sequence: Whole
    parent: bytes
    base_version: Whole
    base_digest: bytes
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
    detail: Whole | str


class Model(NamedTuple):
    """A delta from version `start`, or a snapshot. The digest is recomputed, so it is not sent."""

    number: Whole
    parent: bytes
    signature: bytes
    start: Whole | None
    payload: bytes
    outcomes: list[Outcome]
    successions: bytes | None = None  # of the top hub's keys, since those that signed `start`


class Outcomes(NamedTuple):
    outcomes: list[Outcome]


class Report(NamedTuple):
    """The version that an agent holds, sent when a model did not fit it."""

    held: Manifest


class Period(NamedTuple):
    """A stretch of UTC seconds that may repeat. One with no start is always."""

    start: Finite | None
    length: Positive | None
    every: Annotated[Finite, Field(ge=1)] | None


class Opening(NamedTuple):
    period: Period
    rate_bps: Positive
    round_trip: Positive | None
    datagram_bytes: Whole | None
    byte_allowance: Whole | None


class Schedule(NamedTuple):
    serial: Whole
    windows: Annotated[list[Opening], Field(max_length=1000)]
    silences: Annotated[list[Period], Field(max_length=1000)]


class Policy(NamedTuple):
    """The fleet's settings. An agent ignores the ceilings in it."""

    serial: Whole
    settings: dict[str, dict[str, Any]]


class Evidence(NamedTuple):
    """A hub's guest key and the evidence for it. Both are empty once it stops running attested."""

    serial: Whole
    key: bytes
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

    lineage: bytes
    voucher: bytes


class Descriptor(NamedTuple):
    """A secure round. Its threshold is not here, because each member works that out for itself."""

    number: Whole
    nonce: bytes
    roster: Annotated[list[Seat], _BySeat]
    bits: Annotated[int, Field(ge=2, le=16)]
    step: Annotated[float, Field(ge=1e-12, le=1e6)]
    usual_records: Annotated[Whole, Field(ge=1)] | None
    model: Whole
    model_digest: bytes
    oldest_base: Whole
    training: bytes  # the digest of the settings that every update in it was made under


class Invitation(NamedTuple):
    """`lasts` is in seconds from its arrival, so no common clock is needed."""

    descriptor: Descriptor
    lasts: Finite


class Witness(NamedTuple):
    """Proof that a seat uploaded, with its envelope for one recipient."""

    seat: Whole
    summary: Digest
    signature: bytes
    envelope: bytes


class Roll(NamedTuple):
    """Who uploaded. It asks for shares, and each member decides from it which ones."""

    descriptor: Descriptor
    witnesses: Annotated[list[Witness], _BySeat]


class Shares(NamedTuple):
    round: Digest
    released: Annotated[list[Annotated[bytes, Field(max_length=32 * MOST_SEATS)]], _BySeat]


class Receipt(NamedTuple):
    """For a courier. On a link, receipts are part of the protocol."""

    bundle_ids: list[bytes]


_Secure = Offer | Invitation | Roll | Shares
Message = Update | Model | Outcomes | Report | Schedule | Policy | Evidence | Receipt | _Secure
KINDS: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in get_args(Message)}


# An EMCON level that let uploads go without their shares would spend budget for nothing.
_GOES_WITH = {"offer": "update", "shares": "update", "invitation": "model", "roll": "model"}


def emcon_kind(kind: str) -> str:
    return _GOES_WITH.get(kind, kind)


def kind_of(message: Message) -> str:
    return type(message).__name__.lower()


def encode(body: tuple[Any, ...]) -> bytes:
    """Unused optional last fields are left off: an update's hash and older readers rely on it."""
    required = len(body) - len(getattr(body, "_field_defaults", ()))
    while len(body) > required and body[-1] is None:
        body = body[:-1]
    return cbor2.dumps(body, canonical=True)


def decode(shape: type[Body], data: bytes) -> Body:
    try:
        body: Body = _adapter(shape).validate_python(cbor2.loads(data))  # type: ignore[arg-type]
    except (cbor2.CBORError, ValidationError, RecursionError):
        raise BadInput(f"it is not a well-formed {shape.__name__.lower()}") from None
    return body


def decode_kind(kind: str, data: bytes) -> Message:
    if kind not in KINDS:
        raise BadInput(f"its kind, {kind!r}, is unknown to this version of edge-agent")
    return decode(KINDS[kind], data)


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
