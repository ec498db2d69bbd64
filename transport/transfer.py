"""Which symbol of a bundle to send next: with reports (`Transfer`), or with none (`Push`)."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain

from transport.erasure import INDEXES, Layout, Position, one_way_symbols
from transport.memory import Begun
from transport.wire import Needs

INTERLEAVED_BLOCKS = 16
_EARLIER_CALL = -1  # as a datagram number: any report of the present call covers it
_SPARE_DEVIATIONS = 1.5


class Transfer:
    """Sends each block what it last lacked, less what is in flight, and no symbol twice.

    The receiver's newest report is the whole truth, so the receiver may even lose what it held.
    """

    def __init__(self, layout: Layout, *, resumed: bool) -> None:
        self.layout = layout
        self.uninformed = resumed  # the receiver may hold any part, so ask before sending
        self._needs = Needs({}, 0, cut_short=False)
        self._flight: deque[tuple[int, int]] = deque()  # datagram number and block
        self._flying: Counter[int] = Counter()
        self._next_place: Counter[int] = Counter()
        self._unserved = self._open_blocks()
        self._block = next(self._unserved, None)

    @property
    def in_flight(self) -> int:
        return len(self._flight)

    @property
    def confirmed_bytes(self) -> int:
        layout, needs = self.layout, self._needs
        symbols = min(layout.symbols, needs.horizon * layout.block_symbols)
        symbols -= sum(gap.missing for gap in needs.gaps.values())
        return max(0, min(layout.size, symbols * layout.symbol_bytes))

    def next_position(self, spare_for_loss: float) -> Position | None:
        """With all that is needed in flight, spare symbols can save a round trip."""
        if self.uninformed:
            return None
        while self._block is not None and self._flying[self._block] >= self._missing(self._block):
            self._block = next(self._unserved, None)
        block = self._block
        if block is None and spare_for_loss:
            block = self._most_at_risk(spare_for_loss)
        return None if block is None else Position(block, self._next_place[block] % INDEXES)

    def is_last(self, position: Position) -> bool:
        """Whether, once this symbol is sent, everything needed is in flight."""
        if self._flying[position.block] + 1 < self._missing(position.block):
            return False
        if self._block is None:
            return True
        later = (block for block in self._open_blocks() if block > position.block)
        return all(self._flying[block] >= self._missing(block) for block in later)

    def note_sent(self, number: int, position: Position) -> None:
        self._flight.append((number, position.block))
        self._flying[position.block] += 1
        self._next_place[position.block] += 1

    def note_new_call(self) -> None:
        self._flight = deque((_EARLIER_CALL, block) for _, block in self._flight)

    def note_needs(self, needs: Needs, seen: int) -> None:
        layout = self.layout
        if needs.horizon > layout.blocks or any(
            not 0 <= block < needs.horizon or not 0 < gap.missing <= layout.symbols_in(block)
            for block, gap in needs.gaps.items()
        ):
            return
        while self._flight and self._flight[0][0] <= seen:
            self._flying[self._flight.popleft()[1]] -= 1
        for block, gap in needs.gaps.items():
            self._next_place[block] = max(self._next_place[block], gap.unheld_from)
        self.uninformed = False
        self._needs = needs
        self._unserved = self._open_blocks()
        self._block = next(self._unserved, None)

    def _open_blocks(self) -> Iterator[int]:
        needs = self._needs
        return chain(
            needs.gaps, () if needs.cut_short else range(needs.horizon, self.layout.blocks)
        )

    def _missing(self, block: int) -> int:
        gap = self._needs.gaps.get(block)
        return gap.missing if gap else self.layout.symbols_in(block)

    def _most_at_risk(self, loss: float) -> int | None:
        def shortfall(block: int) -> float:
            flying = self._flying[block]
            deviation = math.sqrt(flying * loss * (1 - loss))
            return self._missing(block) - flying * (1 - loss) + _SPARE_DEVIATIONS * deviation

        block = max(self._open_blocks(), key=shortfall, default=None)
        return block if block is not None and shortfall(block) > 0.5 else None


class Push:
    """Sends every block with enough repair for the planned loss.

    Neighbouring blocks take turns, so that a fade costs each of them a little. The next push of
    the same bundle starts at the first unused place, so that pushes add up at the receiver.
    """

    def __init__(self, layout: Layout, loss: float, begun: Begun) -> None:
        self.layout = layout
        self.loss = loss
        self._first_place, self._group, self._step = begun.first_place, begun.group, begun.step
        self._rounds = one_way_symbols(layout, 0, loss)
        self._last_block_rounds = one_way_symbols(layout, layout.blocks - 1, loss)

    @property
    def begun(self) -> Begun:
        if self.next_position() is None:
            return Begun(self.layout.symbol_bytes, (self._first_place + self._rounds) % INDEXES)
        return Begun(self.layout.symbol_bytes, self._first_place, self._group, self._step)

    def next_position(self) -> Position | None:
        blocks = self.layout.blocks
        while (first := self._group * INTERLEAVED_BLOCKS) < blocks:
            turn, offset = divmod(self._step, min(INTERLEAVED_BLOCKS, blocks - first))
            if turn >= self._rounds:
                self._group, self._step = self._group + 1, 0
            elif first + offset == blocks - 1 and turn >= self._last_block_rounds:
                self._step += 1
            else:
                return Position(first + offset, (self._first_place + turn) % INDEXES)
        return None

    def note_sent(self) -> None:
        self._step += 1
