"""Evidence as it travels: a version byte, then one zlib stream of a header and sized parts."""

import struct
import zlib
from dataclasses import dataclass

from edge_agent.errors import BadInput

MAX_BYTES = 64_000
MAX_UNPACKED_BYTES = 256_000
PLATFORMS = ("sev-snp", "tdx")

_VERSION = b"\x01"
_HEADER = struct.Struct(">BI")
_SIZE = struct.Struct(">I")
_DAMAGED = "the evidence is damaged or cut short"
_TOO_LARGE = "the evidence is larger than any report with its collateral should be"


@dataclass(frozen=True)
class Envelope:
    platform: str
    made_at: int
    report: bytes
    collateral: tuple[bytes, ...]  # The root certificate comes last.

    def pack(self) -> bytes:
        body = _HEADER.pack(PLATFORMS.index(self.platform), self.made_at) + b"".join(
            _SIZE.pack(len(part)) + part for part in (self.report, *self.collateral)
        )
        return _VERSION + zlib.compress(body, 9)

    @classmethod
    def unpack(cls, evidence: bytes) -> Envelope:
        body = _inflate(evidence)
        parts = []
        try:
            platform, made_at = _HEADER.unpack_from(body)
            end = _HEADER.size
            while end < len(body):
                start = end + _SIZE.size
                end = start + _SIZE.unpack_from(body, end)[0]
                parts.append(body[start:end])
        except struct.error:
            raise BadInput(_DAMAGED) from None
        if end != len(body) or len(parts) < 2 or platform >= len(PLATFORMS):
            raise BadInput(_DAMAGED)
        return cls(PLATFORMS[platform], made_at, parts[0], tuple(parts[1:]))


def _inflate(evidence: bytes) -> bytes:
    if len(evidence) > MAX_BYTES:
        raise BadInput(_TOO_LARGE)
    if not evidence.startswith(_VERSION):
        raise BadInput("the evidence is empty, or in a format that this version does not know")
    stream = zlib.decompressobj()
    try:
        body = stream.decompress(evidence[1:], MAX_UNPACKED_BYTES + 1)
    except zlib.error:
        raise BadInput(_DAMAGED) from None
    if len(body) > MAX_UNPACKED_BYTES:
        raise BadInput(_TOO_LARGE)
    if not stream.eof:
        raise BadInput(_DAMAGED)
    if stream.unused_data:
        raise BadInput("other bytes follow the evidence")
    return body
