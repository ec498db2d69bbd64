"""What a link is told by its owner: when it may talk, and where bundles come from and go."""

import math
from dataclasses import dataclass
from typing import Protocol

from transport.errors import TransportError
from transport.identity import PublicIdentity

Address = tuple[str, int]

IP_UDP_HEADER_BYTES = 28
MIN_DATAGRAM_BYTES = 128
MAX_DATAGRAM_BYTES = 65_000
USUAL_DATAGRAM_BYTES = 1232  # crosses any IPv6 path, and most tunnels, unfragmented
_SHORT_DATAGRAM_SECONDS = 2.0
_LONGEST_DATAGRAM_SECONDS = 4.2  # the usual size, at 2.4 kbit/s
_SHORTEST_CHOSEN_BYTES = 200  # below this, headers take most of the air


@dataclass(frozen=True)
class Contact:
    """A span of time in which this end calls a peer.

    `ends_at` is monotonic and may be infinite. `datagram_bytes` is the largest UDP payload. Setting
    `one_way_loss` makes this a push that expects no answer and outlasts that share of loss.
    `byte_allowance` counts both directions, with IP and UDP headers.
    """

    address: Address
    rate_bps: float
    ends_at: float
    round_trip: float | None = None
    datagram_bytes: int | None = None
    one_way_loss: float | None = None
    byte_allowance: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.rate_bps < math.inf:
            raise TransportError(f"a link's rate must be above zero, not {self.rate_bps}")
        if math.isnan(self.ends_at):
            raise TransportError("a contact's end must be a time")
        if self.round_trip is not None and not 0 <= self.round_trip < math.inf:
            raise TransportError(f"a round trip must be zero or more, not {self.round_trip}")
        size = self.datagram_bytes
        if size is not None and not MIN_DATAGRAM_BYTES <= size <= MAX_DATAGRAM_BYTES:
            raise TransportError(
                f"a datagram must be {MIN_DATAGRAM_BYTES} to {MAX_DATAGRAM_BYTES} bytes, not {size}"
            )
        if self.one_way_loss is not None and not 0 <= self.one_way_loss < 1:
            raise TransportError(
                f"the loss to plan for must be at least 0 and below 1, not {self.one_way_loss}"
            )


@dataclass(frozen=True)
class Waiting:
    """A bundle in the outbox."""

    bundle_id: bytes
    size: int


class Post(Protocol):
    """The store, as the link sees it.

    Exceptions pass through the link, except that an OSError from `deliver` is only logged. After
    any failure of `deliver`, the bundle is kept and tried again when its sender next asks. A
    NewerFormatError from it leaves that one bundle unanswered until the next start.
    """

    def peer(self, node_id: bytes) -> PublicIdentity | None:
        """Its newest keys. None for strangers and revoked nodes."""

    def follow(self, peer_id: bytes, successions: bytes) -> bool:
        """Take in a peer's new keys, or raise TransportError. Returns whether they were news."""

    def followed(self, peer_id: bytes) -> int:
        """The newest generation of this node's keys that the peer is known to have."""

    def note_followed(self, peer_id: bytes, generation: int) -> None: ...

    def next_bundle(self, peer_id: bytes) -> Waiting | None:
        """What to send now. Asked when a contact starts, a bundle ends, and after `wake`."""

    def read(self, bundle_id: bytes, offset: int, length: int) -> bytes:
        """Part of a waiting bundle, or fewer bytes than asked for if it has gone."""

    def began(self, peer_id: bytes, bundle_id: bytes) -> None:
        """A first datagram of the bundle has been sent. May be repeated."""

    def acknowledged(self, peer_id: bytes, bundle_id: bytes) -> None:
        """The peer has committed the bundle. May be repeated, or name a bundle that has gone."""

    def pushed(self, peer_id: bytes, bundle_id: bytes) -> None:
        """A one-way transmission has been sent, with all its repair data."""

    def has_received(self, peer_id: bytes, bundle_id: bytes) -> bool: ...

    def deliver(self, peer_id: bytes, bundle_id: bytes, data: bytes) -> None:
        """Commit durably. The receipt is sent only after this returns."""

    def heard(self, peer_id: bytes, address: Address) -> None:
        """Authentic traffic came: once a contact, and again when a new address is proven."""

    def known_address(self, peer_id: bytes) -> Address | None:
        """The address last given to `heard`, in this run or an earlier one."""

    def load_state(self, peer_id: bytes) -> bytes | None: ...

    def save_state(self, peer_id: bytes, state: bytes) -> None:
        """Commit durably: refusing replays after a restart depends on it."""


def choose_datagram_bytes(
    rate_bps: float,
    window_seconds: float = math.inf,
    byte_allowance: int | None = None,
    *,
    one_way: bool = False,
) -> int:
    """As large as is safe, but small enough for several to fit the window and the allowance."""
    seconds = min(_SHORT_DATAGRAM_SECONDS, max(window_seconds, 0) / 3)
    if not one_way:  # with fewer symbols, a push would need a larger share of repair
        seconds = max(seconds, min(_LONGEST_DATAGRAM_SECONDS, window_seconds / 15))
    size = int(seconds * rate_bps / 8) - IP_UDP_HEADER_BYTES
    if byte_allowance is not None:
        size = min(size, byte_allowance // 3)
    return max(_SHORTEST_CHOSEN_BYTES, min(size, USUAL_DATAGRAM_BYTES))
