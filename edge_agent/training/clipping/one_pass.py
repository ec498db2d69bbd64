"""The fast path: every record's gradients from one forward and one backward pass over a chunk.

Under `torch.vmap` no operation can mix records, and a branch on a record's values raises instead
of steering the others. So independence does not rest on what a check happened to try.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, redispatch_function

from edge_agent.training.clipping import layers, norms, recurrent
from edge_agent.training.clipping.gradients import Gradients
from edge_agent.training.clipping.tape import Tape

# Runs the model and the loss on a batch of one record. The values it returns are summed.
RecordLoss = Callable[[Tensor, Tensor], Tensor]

_RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.linear: layers.linear,
    functional.conv1d: layers.convolution,
    functional.conv2d: layers.convolution,
    functional.embedding: layers.embedding,
    functional.scaled_dot_product_attention: layers.attention,
    torch.tanh: layers.tanh,
    Tensor.tanh: layers.tanh,
    torch.mean: layers.mean,
    Tensor.mean: layers.mean,
    functional.adaptive_avg_pool1d: partial(layers.global_pool, dims=1),
    functional.adaptive_avg_pool2d: partial(layers.global_pool, dims=2),
    functional.cross_entropy: layers.cross_entropy,
    functional.layer_norm: norms.layer_norm,
    functional.group_norm: norms.group_norm,
    functional.batch_norm: norms.batch_norm,
    functional.instance_norm: norms.instance_norm,
    torch.lstm: partial(recurrent.layer, cell=recurrent.lstm_cell),
    torch.gru: partial(recurrent.layer, cell=recurrent.gru_cell),
    torch.rnn_tanh: partial(recurrent.layer, cell=recurrent.plain_cell(torch.tanh)),
    torch.rnn_relu: partial(recurrent.layer, cell=recurrent.plain_cell(torch.relu)),
}

# For what the rule leaves: a GPU's fused kernels have no backward pass under vmap.
_unfused_attention = sdpa_kernel(SDPBackend.MATH)(functional.scaled_dot_product_attention)


def gradients_in_one_pass(
    record_loss: RecordLoss, parameters: Sequence[Tensor], inputs: Tensor, targets: Tensor
) -> dict[int, Gradients]:
    tape = Tape(parameters, inputs.shape[0])
    try:
        (losses,) = _run(tape, lambda *record: [record_loss(*record)], inputs, targets)
        return tape.gradients(losses)
    finally:
        tape.forget()


def apart(function: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor) -> list[Tensor]:
    """The results of `function` for each record as a batch of one, stacked."""
    return _run(Tape([], inputs.shape[0]), function, inputs)


def _run(tape: Tape, function: Callable[..., Sequence[Tensor]], *chunk: Tensor) -> list[Tensor]:
    records = [each.unsqueeze(1) for each in chunk]
    with tape, warnings.catch_warnings():
        # vmap loops over an operation that it cannot batch, which is still exact.
        warnings.filterwarnings("ignore", message="There is a performance drop")
        with _ApplyRules(tape):
            results = function(*map(tape.wrap, records))
        return list(map(tape.unwrap, results))


class _ApplyRules(TorchFunctionMode):
    """Sees each torch function that the model calls, so it misses no use of a parameter."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        rule = _RULES.get(func)
        if rule is not None and not self._tape.inside_other_transform():
            output = self._tape.outside(rule, *args, **kwargs)
            if output is not None:
                return output
        elif func is functional.multi_head_attention_forward:
            with self:  # so that the rules reach the linear layers inside
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        elif func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape  # the model doesn't expect convolutions to put channels last
        if func is functional.scaled_dot_product_attention:
            func = _unfused_attention
        return func(*self._separate(args), **{k: self._separate(v) for k, v in kwargs.items()})

    def _separate(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._separate, value))
        return self._tape.own_copy(value) if self._tape.trains(value) else value
