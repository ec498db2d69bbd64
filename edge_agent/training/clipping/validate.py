"""Refuses a model or loss whose records cannot be told apart, and names the fix.

Both paths show the model one record at a time, which is private for any model. But a model that
relies on the rest of its batch would then quietly learn something else than its author meant.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils._pytree import tree_leaves, tree_map_only

from edge_agent.errors import BadInput
from edge_agent.training.clipping.clipper import changes_itself, gradient_of_record, trainable
from edge_agent.training.clipping.one_pass import RecordLoss
from edge_agent.training.clipping.state import Snapshot
from edge_agent.training.gpu.placing import raise_if_machine_fault

Loss = Callable[[Any, Tensor], Tensor]

_PER_RECORD = "make loss(output, target) return one value per record, as reduction='none' does"


def set_training_mode(model: nn.Module) -> None:
    """Train mode, except for the layers that would gather statistics of the records."""
    model.train()
    for name, module in model.named_modules():
        layer = f"{type(module).__name__} layer '{name}'"
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise BadInput(
                f"the {layer} has no running statistics, so each record's output depends on the "
                "others; use GroupNorm or LayerNorm, or set track_running_stats=True"
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise BadInput(
                f"the {layer} rescales the rows that records look up, past the privacy noise; "
                "remove max_norm"
            )
        if isinstance(module, _NormBase) and module.running_mean is not None:
            module.eval()


def validate(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> RecordLoss:
    """Check the model and loss, and return the two joined for a batch of one record."""
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise BadInput("the model has lazy layers; run it once in build_model() to size them")
    parameters = trainable(model)
    if not parameters:
        raise BadInput("the model has nothing to train; give a parameter requires_grad=True")
    if not all(parameter.is_floating_point() for parameter in parameters):
        raise BadInput("the model has complex parameters; keep them as torch.view_as_real pairs")

    snapshot = Snapshot(model, parameters=True)
    try:
        shape = f"records of shape {list(inputs.shape[1:])} and type {inputs.dtype}"
        with _blame(f"the model fails on {shape}", "check build_model() and prepare()"):
            output = model(inputs.clone())
        with _blame("the loss fails on the model's output", "check the labels and loss()"):
            losses = loss(output, targets.clone())
        if changed := snapshot.changed():
            raise changes_itself(changed)
        if not isinstance(losses, Tensor) or losses.shape[:1] not in ((), (len(inputs),)):
            found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise BadInput(f"the loss of {len(inputs)} records is {found}; {_PER_RECORD}")
        if not losses.requires_grad:
            raise BadInput(
                "the loss does not depend on any trainable parameter; look for detach(), "
                "argmax() or no_grad() in the model and the loss"
            )

        record_loss = for_one_record(model, loss, output)
        with _blame("the model or loss fails on a batch of one record", "name squeeze()'s dim"):
            gradient_of_record(record_loss, parameters, inputs[:1].clone(), targets[:1].clone())
        with torch.no_grad(), _blame("the model or loss fails on synthetic records", "check it"):
            _check_independence(model, loss, inputs, targets)
            if losses.dim() == 0:
                _check_reduction(model, loss, output, targets)
        return record_loss
    finally:
        snapshot.restore()


def for_one_record(model: nn.Module, loss: Loss, batch_output: object) -> RecordLoss:
    dims = batch_output.dim() if isinstance(batch_output, Tensor) else 0

    def record_loss(record: Tensor, target: Tensor) -> Tensor:
        output = model(record)
        if dims and output.dim() == dims - 1:  # a bare squeeze() took the batch dimension too
            output = output.unsqueeze(0)
        return loss(output, target)

    return record_loss


def _check_independence(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> None:
    """A record's output and loss must not change when its neighbours become copies of it."""
    count, tolerance = len(inputs), precision(model)

    def run(order: list[int]) -> tuple[list[Tensor], Tensor]:
        torch.manual_seed(0)  # the same dropout masks each time
        output = model(inputs[order])
        rows = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.shape[:1] == (count,)]
        return rows, loss(output, targets[order])

    outputs, losses = run(list(range(count)))
    for index in range(count):
        outputs_alone, losses_alone = run([index] * count)
        same_output = all(
            mixed.shape == pure.shape
            and close(mixed[index], pure[index], tolerance, mixed.float().norm())
            for mixed, pure in zip(outputs, outputs_alone, strict=False)
        )
        if losses.dim():
            if close(losses[index], losses_alone[index], tolerance, losses.float().norm()):
                continue
            if same_output:
                raise BadInput(
                    "one record's loss depends on the other records in its batch; check that "
                    "output and target have the same shape, and take no sum or mean over records"
                )
        if not same_output:
            raise BadInput(
                "one record's output depends on the other records in its batch; take no "
                "statistics over dimension 0, and give attention and RNN layers batch_first=True"
            )


def _check_reduction(model: nn.Module, loss: Loss, output: object, targets: Tensor) -> None:
    """A plain mean or sum is exact one record at a time. A weighted mean would lose its weights."""
    count = len(targets)

    def loss_of(order: list[int]) -> Tensor:
        rows = tree_map_only(Tensor, lambda t: t[order] if t.shape[:1] == (count,) else t, output)
        return loss(rows, targets[order]).float()

    together = loss_of(list(range(count)))
    apart = torch.stack([loss_of([index] * count) for index in range(count)]).mean()
    if not close(together, apart, precision(model), apart.abs()):
        raise BadInput(
            "the loss weighs records against each other, as class weights do under a mean; "
            + _PER_RECORD
        )


def precision(model: nn.Module) -> float:
    """The relative difference that a change in the order of the arithmetic can explain."""
    floats = [p.dtype for p in model.parameters() if p.is_floating_point()]
    return max(1e-3, 8 * max(torch.finfo(dtype).eps for dtype in floats))


def close(found: Tensor, expected: Tensor, tolerance: float, scale: Tensor) -> bool:
    """Whether the distance is within `tolerance × scale`. A scale that is NaN decides nothing."""
    distance = (found.float() - expected.float()).norm()
    return bool(distance <= tolerance * scale + 1e-12 or not scale.isfinite())


@contextmanager
def _blame(cause: str, fix: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise_if_machine_fault(error)
        detail = str(error).strip().partition("\n")[0]
        raise BadInput(f"{cause} ({type(error).__name__}: {detail}); {fix}") from error
