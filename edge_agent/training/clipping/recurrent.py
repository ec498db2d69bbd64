"""Rules, as in `layers`, for LSTM, GRU and RNN layers, whose fused kernels vmap cannot run.

Written out step by step, each is two linear layers with one position for each moment.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edge_agent.training.clipping.layers import watch_linear
from edge_agent.training.clipping.tape import Tape

State = Sequence[Tensor]
# From the two linear layers' outputs and the old state to the new, which begins with the output.
Cell = Callable[[Tensor, Tensor, State], State]


def lstm_cell(of_input: Tensor, of_state: Tensor, state: State) -> State:
    admit, retain, candidate, show = (of_input + of_state).chunk(4, 1)
    memory = retain.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def gru_cell(of_input: Tensor, of_state: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    (gates, new), (state_gates, old) = (t.split_with_sizes(sizes, 1) for t in (of_input, of_state))
    reset, retain = (gates + state_gates).sigmoid().chunk(2, 1)
    return (torch.addcmul(new, reset, old).tanh().lerp(state[0], retain),)


def plain_cell(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda of_input, of_state, _: (activation(of_input + of_state),)


def layer(
    tape: Tape, input: Tensor, start: Any, weights: Any, *options: Any, cell: Cell
) -> tuple[Tensor, ...] | None:
    """Not for packed sequences, which come with other arguments, or an LSTM's projections."""
    if len(options) != 6 or not isinstance(options[0], bool):
        return None
    biased, depth, dropout, training, both_ways, batch_first = options
    directions, each_has = 1 + both_ways, 4 if biased else 2
    if len(weights) != depth * directions * each_has or not tape.same_for_all(*weights):
        return None
    stacked = tape.unwrap(input)
    sequences = (stacked if batch_first else stacked.transpose(1, 2)).flatten(0, 1)
    parts = [start] if isinstance(start, Tensor) else start
    starts = [tape.unwrap(part).transpose(0, 1).flatten(1, 2) for part in parts]
    ends = []
    for level in range(depth):
        sequences = functional.dropout(sequences, dropout, training) if level else sequences
        outputs = []
        for backwards in range(directions):
            at = level * directions + backwards
            own = [*weights[at * each_has : (at + 1) * each_has], None, None]
            ordered = sequences.flip(1) if backwards else sequences
            output, end = _sweep(tape, cell, ordered, [part[at] for part in starts], own)
            outputs.append(output.flip(1) if backwards else output)
            ends.append(end)
        sequences = torch.cat(outputs, 2) if both_ways else outputs[0]
    output = torch.unflatten(sequences, 0, (tape.records, -1))
    last = (
        torch.unflatten(torch.stack(part, 1), 0, (tape.records, -1))
        for part in zip(*ends, strict=True)
    )
    return (
        tape.wrap(output if batch_first else output.transpose(1, 2)),
        *(tape.wrap(part.transpose(1, 2)) for part in last),
    )


def _sweep(
    tape: Tape, cell: Cell, sequences: Tensor, state: State, weights: Sequence[Any]
) -> tuple[Tensor, State]:
    input_weight, state_weight, input_bias, state_bias = weights[:4]
    rows = sequences.flatten(0, 1)
    of_inputs = functional.linear(rows, tape.stand_in(input_weight), tape.stand_in(input_bias))
    watch_linear(tape, of_inputs, rows, input_weight, input_bias)
    of_inputs = torch.unflatten(of_inputs, 0, sequences.shape[:2])

    # Every moment's product is added to its own part of this, which so collects their gradients.
    offsets = rows.new_zeros(len(state_weight), requires_grad=tape.trains(state_weight))
    offsets = offsets if state_bias is None else offsets + tape.stand_in(state_bias)
    offsets, matrix = offsets.expand(of_inputs.shape), tape.stand_in(state_weight).T
    history = [state[0]]
    for of_input, offset in zip(of_inputs.unbind(1), offsets.unbind(1), strict=True):
        state = cell(of_input, torch.addmm(offset, state[0], matrix), state)
        history.append(state[0])
    watch_linear(tape, offsets, torch.stack(history[:-1], 1).detach(), state_weight, state_bias)
    return torch.stack(history[1:], 1), state
