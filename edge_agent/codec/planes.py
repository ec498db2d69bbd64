"""Lossless coding of small integers, as bit planes through zstd.

Each chunk's magnitudes lose `shift` low bits, which go as they are. Plane k then holds, for each
value that is at least k, whether it is above k; so planes shrink as they rise, and each has one
skew for zstd's Huffman stage to exploit. Rare values past the last plane go as 32-bit numbers.
Last come the signs of what is not zero.
"""

from collections.abc import Iterator

import numpy as np
import zstandard
from numpy.typing import NDArray

from edge_agent.errors import BadInput

Integers = NDArray[np.int32]

LARGEST = 2**30 - 1
_CHUNK = 1 << 20
_PLANES = 24
# A zstd block has a header and a code table of its own, which a short plane cannot repay.
_OWN_BLOCK_BYTES = 160
_FORMAT = zstandard.FORMAT_ZSTD1_MAGICLESS
# Noise has no repeats worth finding, and short chance matches cost more than they save.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, window_log=17, format=_FORMAT
)


def pack(values: Integers) -> bytes:
    stream = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj()
    packed = []
    for start in range(0, len(values), _CHUNK):
        for part in _parts(values[start : start + _CHUNK]):
            packed.append(stream.compress(part))
            if len(part) >= _OWN_BLOCK_BYTES:
                packed.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*packed, stream.flush()])


def unpack(data: bytes, count: int) -> Integers:
    """Never inflates more than `count` values need, whatever the data claims."""
    values = np.empty(count, np.int32)
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 20, format=_FORMAT)
    try:
        with decompressor.stream_reader(data) as reader:
            for start in range(0, count, _CHUNK):
                values[start : start + _CHUNK] = _chunk(reader, min(_CHUNK, count - start))
            if reader.read(1):
                raise ValueError("it is too long")
    except (zstandard.ZstdError, ValueError) as error:
        raise BadInput(f"the data does not hold {count:,} values: {error}") from None
    return values


def _parts(values: Integers) -> Iterator[bytes]:
    magnitudes = np.abs(values)
    # The median, because a few small tensors on fine steps must not set the shift for all.
    shift = max(0, int(np.median(magnitudes[:: 1 + len(values) // 4096])).bit_length() - 1)
    yield bytes([shift])
    rising = magnitudes >> shift
    for plane in range(_PLANES):
        if not len(rising):
            break
        above = rising > plane
        yield np.packbits(above).tobytes()
        rising = rising.compress(above)
    yield rising.astype("<u4").view(np.uint8).reshape(-1, 4).T.tobytes()
    for bit in range(shift):
        yield np.packbits((magnitudes >> bit) & 1).tobytes()
    yield np.packbits(values.compress(magnitudes > 0) < 0).tobytes()


def _chunk(reader: zstandard.ZstdDecompressionReader, count: int) -> Integers:
    def take(size: int) -> NDArray[np.uint8]:
        data = reader.read(size)
        if len(data) < size:
            raise ValueError("it ends early")
        return np.frombuffer(data, np.uint8)

    def bits(size: int) -> NDArray[np.bool_]:
        return np.unpackbits(take((size + 7) // 8), count=size).view(np.bool_)

    shift = int(take(1)[0])
    values = np.zeros(count, np.int32)
    rising = np.arange(count)
    for plane in range(_PLANES):
        if not len(rising):
            break
        rising = rising.compress(bits(len(rising)))
        values[rising] = plane + 1
    escaped = np.ascontiguousarray(take(4 * len(rising)).reshape(4, -1).T).view("<u4").ravel()
    if shift > 29 or max(int(escaped.max(initial=0)), int(values.max())) << shift > LARGEST:
        raise ValueError("a value is out of range")
    values[rising] = escaped
    values <<= shift
    for bit in range(shift):
        values |= bits(count).astype(np.int32) << bit
    signed = np.flatnonzero(values)
    values[signed.compress(bits(len(signed)))] *= -1
    return values
