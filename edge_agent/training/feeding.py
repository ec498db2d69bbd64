"""From stored records to the tensors that the model takes, one record at a time in effect."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from edge_agent.errors import BadInput
from edge_agent.training.clipping.state import fixed_randomness
from edge_agent.training.forms import Form
from edge_agent.training.gpu.placing import is_about_a_type
from edge_agent.training.recipe import Recipe

Batch = tuple[Tensor, Tensor]

SYNTHETIC_RECORDS = 4
_LUMINANCE = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Feeder:
    """Files don't say whether whole numbers are tokens or amounts, so `fit` asks the model."""

    recipe: Recipe
    form: Form
    device: torch.device
    float_type: torch.dtype
    whole_inputs: bool
    whole_targets: bool
    channels: int  # 0 leaves each picture grey or colour, as it is
    shape: tuple[int, ...] | None = None
    stored_as: tuple[tuple[int, ...], str] = (), "<f4"

    @classmethod
    def fit(cls, recipe: Recipe, model: nn.Module, form: Form, first: NDArray[Any]) -> Feeder:
        """Only the shape of the `first` record counts, or it would decide how all are fed."""
        weight = next(each for each in model.parameters() if each.is_floating_point())
        channels = (3, 1) if form.encoding == "image" else (0,)
        faults, gpu_fault = [], None
        for count, whole_inputs, whole_targets in product(channels, (False, True), (False, True)):
            if whole_targets and np.dtype(form.target_dtype).kind != "i":
                continue
            feeder = cls(
                recipe, form, weight.device, weight.dtype, whole_inputs, whole_targets, count
            )
            try:
                feeder = feeder.shaped_for(first)
                feeder._try(model, *feeder.synthetic(SYNTHETIC_RECORDS))
                if count == 3 and form.keeps_grey and feeder._tells_grey_from_colour(model, first):
                    return replace(feeder, channels=0).shaped_for(first)
                return feeder
            except BadInput as fault:
                is_converted = bool(count) and count != len(first)
                faults.append((whole_inputs, not whole_targets, is_converted, fault))
            except RuntimeError as error:
                if not is_about_a_type(error):
                    raise
                gpu_fault = error
        # Where no type suits the GPU, the CPU has the last word.
        raise gpu_fault or min(faults, key=lambda each: each[:-1])[-1]

    def shaped_for(self, first: NDArray[Any]) -> Feeder:
        shape = tuple(self._prepared_or_blamed(first).shape)
        return replace(self, shape=shape, stored_as=(first.shape, first.dtype.str))

    def try_record(self, model: nn.Module, inputs: Any, targets: NDArray[Any]) -> None:
        """Raises BadInput unless the model can take this real record, so it is not for training."""
        record = self._prepared_or_blamed(inputs[0])
        if self.whole_inputs and record.is_floating_point() and bool((record % 1).any()):
            raise BadInput("the model takes whole numbers, and the records are not")
        self._try(model, self._cast(record[None]), self.targets(targets))

    def require_alike(self, values: NDArray[Any], name: str) -> Tensor:
        """Runs leave out a record of another shape than the first, and charge it all the same."""
        record = self._prepared_or_blamed(values, f"cannot prepare {name}")
        if record.shape != self.shape:
            raise BadInput(
                f"{name} has the shape {list(record.shape)} and the first has "
                f"{list(self.shape or ())}; the recipe's prepare() must make them alike"
            )
        return record

    def batch(self, inputs: Any, targets: NDArray[Any]) -> Batch:
        prepared, kept = self.inputs(inputs)
        return prepared, self.targets(targets[kept])

    def inputs(self, inputs: Any) -> tuple[Tensor, slice | list[int]]:
        """And which are kept: one that cannot be prepared is left out, so it cannot stop a run."""
        if self.form.encoding == "array" and self.recipe.prepare is None:
            return self._cast(torch.from_numpy(inputs)), slice(None)
        if self.form.encoding == "array" and self.recipe.prepare is not None:
            # vmap keeps records apart as a loop does, at a fraction of the cost, where it can.
            with suppress(Exception):
                batched = torch.vmap(self.recipe.prepare, randomness="different")
                return self._cast(batched(torch.tensor(inputs))), slice(None)
        prepared = {}
        for index, values in enumerate(inputs):
            try:
                prepared[index] = self.prepared(values)
            except Exception:
                continue
        kept = [index for index, record in prepared.items() if record.shape == self.shape]
        stacked = (
            torch.stack([prepared[i] for i in kept]) if kept else torch.empty(0, *self.shape or ())
        )
        return self._cast(stacked), kept

    def prepares_all(self, inputs: NDArray[Any]) -> bool:
        """Whether `prepare`, given these together, makes each finite and of the right shape."""
        assert self.recipe.prepare
        with suppress(Exception):
            prepared = torch.vmap(self.recipe.prepare, randomness="different")(torch.tensor(inputs))
            return prepared.shape[1:] == self.shape and bool(prepared.isfinite().all())
        return False

    def prepared(self, values: NDArray[Any]) -> Tensor:
        record = torch.from_numpy(np.asarray(values))
        if self.form.encoding == "image":
            record = record / 255
            if len(record) == 3 and self.channels == 1:
                record = torch.tensordot(torch.tensor(_LUMINANCE), record, dims=1)[None]
            record = record.expand(self.channels or -1, -1, -1).contiguous()
        return torch.as_tensor(self.recipe.prepare(record)) if self.recipe.prepare else record

    def targets(self, targets: NDArray[Any]) -> Tensor:
        then, now = self.form.classes, self.recipe.classes
        if then and now and list(then) != now and targets.size == len(targets):
            if gone := sorted(set(then) - set(now)):
                raise BadInput(
                    f"stored records may have the label {gone[0]!r}, which CLASSES lacks"
                )
            targets = np.array([now.index(name) for name in then])[targets]
        wanted = torch.int64 if self.whole_targets else self.float_type
        return torch.from_numpy(targets).to(self.device, wanted)

    def synthetic(self, count: int) -> Batch:
        """Made-up records with the real ones' shapes and types, and nothing else of them."""
        generator = torch.Generator().manual_seed(0)
        inputs = torch.rand(count, *self.shape or (), generator=generator)
        targets = torch.rand(count, *self.form.target_shape, generator=generator)
        inputs = inputs.round() if self.whole_inputs else inputs
        targets = targets.round().long() if self.whole_targets else targets.to(self.float_type)
        return self._cast(inputs), targets.to(self.device)

    def made_up(self) -> NDArray[Any]:
        """As `synthetic`, but one input, and as `prepare` would be given it."""
        shape, dtype = self.stored_as
        are_pixels = np.dtype(dtype) == np.uint8 and not self.whole_inputs
        values = np.random.default_rng(0).random(shape) * (256 if are_pixels else 2)
        return np.asarray(values).astype(dtype)

    def _cast(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.device, torch.int64 if self.whole_inputs else self.float_type)

    def _prepared_or_blamed(
        self, values: NDArray[Any], failure: str = "failed in prepare()"
    ) -> Tensor:
        with self.recipe.blamed(failure):
            return self.prepared(np.array(values))

    def _try(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
        record = f"a record of shape {list(inputs.shape[1:])}"
        trained = [each for each in model.parameters() if each.requires_grad]
        with evaluating(model), torch.enable_grad():
            with self.recipe.blamed(f"cannot take {record}, which prepare() could change"):
                output = model(inputs)
            self._check_classes(output)
            if self.recipe.own_loss is None:
                if targets.is_floating_point() and targets.shape != output.shape:
                    raise BadInput(
                        "the labels are not whole numbers; for regression, define loss()"
                    )
                # Their range is checked apart, for a clearer message.
                targets = torch.zeros_like(targets)
            with self.recipe.blamed("cannot compute the loss of these labels"):
                losses = self.recipe.loss(output, targets)
                torch.autograd.grad(losses.sum(), trained, allow_unused=True)

    def _tells_grey_from_colour(self, model: nn.Module, first: NDArray[Any]) -> bool:
        """Whether the model takes one channel too, and neither averages three nor copies one."""
        try:
            grey = replace(self, channels=1).shaped_for(first)
            grey._try(model, *grey.synthetic(SYNTHETIC_RECORDS))
        except BadInput:
            return False
        colour = 255 * np.random.default_rng(0).random((3, *first.shape[1:]), np.float32)
        level = colour.mean(0, keepdims=True)
        with self.recipe.blamed("fails on a grey picture"), evaluating(model), torch.no_grad():
            one, grey_shapes = grey._watched(model, level)
            copies, colour_shapes = self._watched(model, level)
            three, _ = self._watched(model, colour)
        # Outputs are not enough: an untrained reader of rows may make nothing of the extra ones.
        if grey_shapes and grey_shapes == colour_shapes and not _differ(one, copies):
            return False
        return _differ(one, three)

    def _watched(self, model: nn.Module, picture: NDArray[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and the shapes that reach the layers with weights."""
        shapes: list[Any] = []

        def note(layer: nn.Module, inputs: Any) -> None:
            if list(layer.parameters()) and not list(layer.children()):
                shapes.extend(each.shape for each in inputs if isinstance(each, Tensor))

        # A random prepare() must not give `data add` one answer and a run another.
        with fixed_randomness(), register_module_forward_pre_hook(note):
            return tree_leaves(model(self._cast(self.prepared(picture)[None]))), shapes

    def _check_classes(self, output: Any) -> None:
        classes = self.recipe.classes
        if self.recipe.own_loss is not None:
            return
        if not isinstance(output, Tensor) or output.ndim < 2 or output.shape[1] < 2:
            raise BadInput(
                "the model must give a score for each class, or the recipe define loss()"
            )
        if classes and len(classes) != output.shape[1]:
            raise BadInput(
                f"the model has {output.shape[1]} outputs, and CLASSES {len(classes)} names"
            )


def _differ(one: list[Any], other: list[Any]) -> bool:
    return any(
        a.shape != b.shape or not torch.allclose(a, b, rtol=1e-3, atol=1e-5)
        for a, b in zip(one, other, strict=False)
        if isinstance(a, Tensor)
    )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode, in which records change no buffer; then each layer as it was."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
