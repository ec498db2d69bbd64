"""Clips and sums per-record gradients, a chunk at a time."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from edge_agent.errors import BadInput
from edge_agent.training.clipping.chain import Chain
from edge_agent.training.clipping.gradients import Gradients, Whole, add_clipped, squared_norms
from edge_agent.training.clipping.one_pass import RecordLoss, gradients_in_one_pass
from edge_agent.training.clipping.state import Snapshot
from edge_agent.training.gpu.placing import raise_if_machine_fault
from edge_agent.training.weights import shaped_like

log = logging.getLogger(__name__)

ONE_PASS = "one pass"
ONE_AT_A_TIME = "one record at a time"

_USUAL_BATCH = 64

Path = Callable[[Tensor, Tensor], dict[int, Gradients]]


class Clipper:
    """Made by `choose_clipper`, for one model and loss.

    `dropped` counts the records that have contributed zero because their gradient was not finite
    or the model raised on them. It comes from raw records, so it must stay on the platform.
    """

    def __init__(
        self,
        model: nn.Module,
        record_loss: RecordLoss,
        example: tuple[Tensor, Tensor],
        *,
        chunk_records: int | None,
        chain: Chain | None = None,
        copy_records: bool = True,
        reason: str = "",
    ) -> None:
        self.name = ONE_AT_A_TIME if chunk_records is None else ONE_PASS
        self.reason = reason  # why the fast path is not in use
        self.chunk_records = chunk_records
        self.chain = chain  # a shorter way through one pass, for records like the example
        self.pads = example[0].is_cuda
        self.dropped = 0
        self._model = model
        self._record_loss = record_loss
        self._copy_records = copy_records
        self._parameters = trainable(model)
        self._modes = [(module, module.training) for module in model.modules()]
        self._snapshot = Snapshot(model)
        self._most_expected = _USUAL_BATCH
        self._example_form = _form(*example)
        self._known_forms = {self._example_form}
        self._warned = False

    def expect(self, records: float) -> None:
        """Size padded chunks for Poisson batches of this mean, which must be public."""
        self._most_expected = math.ceil(records + 3 * math.sqrt(records))

    def clipped_sum(self, inputs: Tensor, targets: Tensor, clip_norm: float) -> Tensor:
        """The flat float32 sum of the records' gradients, each at most `clip_norm` long."""
        size = sum(parameter.numel() for parameter in self._parameters)
        flat = self._parameters[0].new_zeros(size, dtype=torch.float32)
        self.add_clipped_sum(flat, inputs, targets, clip_norm)
        return flat

    def add_clipped_sum(
        self, flat: Tensor, inputs: Tensor, targets: Tensor, clip_norm: float
    ) -> None:
        """As `clipped_sum`, onto what `flat` holds, which saves a copy of the model's size."""
        if not 0 < clip_norm < math.inf:
            raise ValueError(f"the clipping norm must be positive and finite, not {clip_norm}")
        count = inputs.shape[0]
        if count != targets.shape[0]:
            raise ValueError(f"{count} inputs do not match {len(targets)} targets")
        if count == 0:
            return
        for module, training in self._modes:  # the caller may have evaluated in between
            if module.training != training:  # reading is much cheaper than Module.__setattr__
                module.training = training
        if (form := _form(inputs, targets)) not in self._known_forms:
            self._check_form(inputs, targets)
        totals = shaped_like(self._parameters, flat)
        if not (size := self.chunk_records):
            self._add_one_at_a_time(inputs, targets, totals, clip_norm)
            return
        path = self.chain.gradients if self.chain and form == self._example_form else self._one_pass
        if self.pads:
            size = math.ceil(self._most_expected / math.ceil(self._most_expected / size))
            add = partial(self._add_padded, path, totals, size)
        else:
            add = partial(self._add_unpadded, path, totals)
        pending = _split(inputs, targets, math.ceil(count / size))
        while pending:
            chunk = pending.pop(0)
            if add(*chunk, clip_norm):
                continue
            if len(chunk[0]) > 1:
                # The paths round differently, so a bad record must not decide its neighbours' path.
                pending += _split(*chunk, 2)
            else:
                self._add_one_at_a_time(*chunk, totals, clip_norm)

    def _blank(self, *batch: Tensor) -> list[Tensor]:
        """A record of zeros, in the batch's form."""
        return [torch.zeros_like(each[:1], device=self._parameters[0].device) for each in batch]

    def _check_form(self, inputs: Tensor, targets: Tensor) -> None:
        """Fail on a shape or type that would drop every record, without looking at any."""
        try:
            self._record_loss(*self._blank(inputs, targets))
        except Exception as error:
            raise_if_machine_fault(error)
            raise BadInput(
                f"the model cannot take {inputs.dtype} records of shape {list(inputs.shape[1:])} "
                f"with {targets.dtype} labels of shape {list(targets.shape[1:])} ({error}); "
                "convert them in prepare()"
            ) from error
        finally:
            self._snapshot.restore()
        self._known_forms.add(_form(inputs, targets))

    def _one_pass(self, inputs: Tensor, targets: Tensor) -> dict[int, Gradients]:
        try:
            with torch.enable_grad():
                return gradients_in_one_pass(self._record_loss, self._parameters, inputs, targets)
        finally:
            self._snapshot.restore()

    def _add_padded(
        self,
        path: Path,
        totals: Sequence[Tensor],
        size: int,
        inputs: Tensor,
        targets: Tensor,
        clip_norm: float,
    ) -> bool:
        """Fill the chunk up to `size` with copies of its first record, clipped to nothing.

        A GPU picks its kernels by their tensors' sizes, and each kernel rounds in its own way. If
        the size followed the batch, one more record could change the gradients of all the others.
        """
        count, chunk = len(inputs), (t.detach().to(totals[0].device) for t in (inputs, targets))
        padded = (torch.cat([t, t[:1].expand(size - count, *t.shape[1:])]) for t in chunk)
        if not (gradients := _unless_it_fails(path, *padded)):
            return gradients is not None
        with torch.inference_mode():
            squares = squared_norms(gradients)
            if finite := bool(squares.isfinite().all()):
                clip_norms = totals[0].new_zeros(size)
                clip_norms[:count] = clip_norm
                add_clipped(totals, gradients, squares, clip_norms)
        return finite

    def _add_unpadded(
        self,
        path: Path,
        totals: Sequence[Tensor],
        inputs: Tensor,
        targets: Tensor,
        clip_norm: float,
    ) -> bool:
        own = (t.detach().to(totals[0].device, copy=self._copy_records) for t in (inputs, targets))
        if (gradients := _unless_it_fails(path, *own)) is not None:
            self._add_clipped(gradients, totals, clip_norm)
        return gradients is not None

    def _add_one_at_a_time(
        self, inputs: Tensor, targets: Tensor, totals: Sequence[Tensor], clip_norm: float
    ) -> None:
        # Here the model may take branches that no check has seen, and write to itself in them.
        weights = Snapshot(self._model, parameters=True)
        device = totals[0].device
        for pair in zip(inputs, targets, strict=True):
            record, target = (t.detach().unsqueeze(0).to(device, copy=True) for t in pair)
            try:
                found = gradient_of_record(self._record_loss, self._parameters, record, target)
            except Exception as error:
                raise_if_machine_fault(error)
                # Failing the run would tell the hub that such a record exists.
                self._drop(1, f"the model raised {type(error).__name__}: {error}")
                continue
            finally:
                self._snapshot.restore()
            gradients: dict[int, Gradients] = {
                at: Whole(gradient.unsqueeze(0)) for at, gradient in found.items()
            }
            self._add_clipped(gradients, totals, clip_norm)
        if changed := weights.changed():
            weights.restore()
            raise changes_itself(changed)

    @torch.inference_mode()
    def _add_clipped(
        self, gradients: dict[int, Gradients], totals: Sequence[Tensor], clip_norm: float
    ) -> None:
        if not gradients:
            return
        squares = squared_norms(gradients)
        if not math.isfinite(squares.max()):
            finite = squares.isfinite()
            # Zero times NaN is NaN, so these records have to be taken out, not scaled.
            self._drop(int((~finite).sum()), "its gradient is not finite")
            if not finite.any():
                return
            squares = squares[finite]
            gradients = {at: each.only(finite) for at, each in gradients.items()}
        add_clipped(totals, gradients, squares, clip_norm)

    def _drop(self, count: int, why: str) -> None:
        self.dropped += count
        if not self._warned:
            self._warned = True
            log.warning("A record contributes nothing to training, because %s", why)


def _unless_it_fails(path: Path, *chunk: Tensor) -> dict[int, Gradients] | None:
    """One bad record, such as a label out of range, fails its whole chunk."""
    try:
        return path(*chunk)
    except Exception as error:
        raise_if_machine_fault(error)
        return None


def _split(inputs: Tensor, targets: Tensor, chunks: int) -> list[tuple[Tensor, Tensor]]:
    if chunks == 1:
        return [(inputs, targets)]
    return list(zip(inputs.tensor_split(chunks), targets.tensor_split(chunks), strict=True))


def _form(inputs: Tensor, targets: Tensor) -> tuple[object, ...]:
    return inputs.shape[1:], inputs.dtype, targets.shape[1:], targets.dtype


def trainable(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradient_of_record(
    record_loss: RecordLoss, parameters: Sequence[Tensor], record: Tensor, target: Tensor
) -> dict[int, Tensor]:
    """Plain autograd, for the parameters that this record used, by their position."""
    with torch.enable_grad():
        loss = record_loss(record, target).sum()
        if not loss.requires_grad:
            return {}
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {at: each.to_dense().float() for at, each in enumerate(found) if each is not None}


def changes_itself(names: Sequence[str]) -> BadInput:
    return BadInput(
        f"the model changes {', '.join(names[:3])} while it runs, which could carry records past "
        "the privacy noise; make forward() leave buffers and parameters as they are"
    )
