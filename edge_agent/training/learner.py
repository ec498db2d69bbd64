"""The recipe's model, on a node's own records."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edge_agent.codec.layout import Layout
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput
from edge_agent.learning import Scores, Stock
from edge_agent.privacy.randomness import Randomness
from edge_agent.training import weights
from edge_agent.training.clipping import Clipper, choose_clipper
from edge_agent.training.datasets import Dataset
from edge_agent.training.descent import PrivateDescent
from edge_agent.training.feeding import SYNTHETIC_RECORDS, Batch, Feeder, evaluating
from edge_agent.training.forms import Form
from edge_agent.training.gpu.placing import place
from edge_agent.training.recipe import Recipe
from edge_agent.training.routes import Route, Router
from edge_agent.training.sources import joined, map_small
from store.transaction import Row

# Features are computed ahead of need if this many runs would sample the average record once.
_RUNS_AHEAD = 20
_SCORED_AT_ONCE = 128
_RESULTS_GATHERED = 64
_TARGET_VALUES = 256
_VALUES_ADMITTED_AT_ONCE = 1 << 20


class _Judged(NamedTuple):
    """A value for each record, as in `Scores`. The last two are empty without classes."""

    losses: Tensor
    scores: Tensor
    labels: Tensor
    doubts: Tensor


class RecipeLearner:
    def __init__(
        self, recipe: Recipe, layout: Layout, frozen: bytes, randomness: Randomness
    ) -> None:
        self.recipe = recipe
        self._randomness = randomness
        self._feeders: dict[Form, Feeder] = {}
        self._clipper: Clipper | None = None
        self.model = recipe.build()
        weights.require_same(self.model, layout)
        weights.load_frozen(self.model, layout, frozen)
        place(self.model)
        self._router = Router(recipe, self.model, layout)

    def examine(self, stocks: Sequence[Stock]) -> tuple[Route, Clipper]:
        """Raises BadInput unless the model can be trained privately on these records."""
        feeders = list(map(self.fit, stocks))
        if self._clipper is None:
            self._clipper = self.clipper_for(feeders[0])
        route = self._router.route(stocks, feeders)
        return route, route.split.clipper if route.split else self._clipper

    def clipper_for(self, feeder: Feeder) -> Clipper:
        return choose_clipper(self.model, self.recipe.loss, *feeder.synthetic(SYNTHETIC_RECORDS))

    def descend(
        self, run: Row, rates: Sequence[tuple[Stock, float]], base: Floats, progress: Floats
    ) -> PrivateDescent:
        route, clipper = self.examine([stock for stock, _ in rates])
        sources = [(source, rate) for source, (_, rate) in zip(route.sources, rates, strict=True)]
        if route.split is None:
            map_small(route.sources)
        steps_left = max(1, run.steps - run.steps_done)

        def batches() -> Iterator[Batch]:
            for source, rate in sources:
                if rate * run.steps * _RUNS_AHEAD >= 1:
                    # A share with each step, so that the run can still pause and save its progress.
                    source.fill(math.ceil(source.stock.size / steps_left))
                yield from source.batches(self._randomness.poisson_sample(source.stock.size, rate))

        return PrivateDescent(
            self.model, clipper, lambda: joined(batches()), self._randomness, run, base, progress
        )

    def score(self, values: Floats, stocks: Sequence[Stock], most: int) -> Scores:
        """On about `most` records, evenly spread and the same for every model."""
        total = sum(stock.size for stock in stocks)
        chosen = np.unique(np.linspace(0, total - 1, min(most, total)).astype(np.int64))
        ends = np.cumsum([stock.size for stock in stocks])
        shares = np.split(chosen, np.searchsorted(chosen, ends[:-1])) if stocks else []
        route = self._router.route(stocks, list(map(self.fit, stocks)))
        batches = (
            batch
            for source, share, end in zip(route.sources, shares, ends, strict=True)
            for batch in source.batches(share - (end - source.stock.size))
        )
        return self._score(route.module, values, joined(batches))

    def downhill(
        self, values: Floats, stock: Stock, positions: NDArray[np.int64], clip_norm: float
    ) -> Floats:
        (route, clipper), total = self.examine([stock]), torch.zeros(len(values))
        weights.load_weights(list(weights.trainable(self.model).values()), torch.from_numpy(values))
        for inputs, targets in route.sources[0].batches(np.sort(positions)):
            total -= clipper.clipped_sum(inputs, targets, clip_norm).cpu()
        step: Floats = total.div_(len(positions)).numpy()
        return step

    def score_dataset(self, values: Floats, dataset: Dataset) -> Scores:
        feeder = self.admit(dataset)
        starts = range(0, len(dataset), _SCORED_AT_ONCE)
        spans = (range(start, min(len(dataset), start + _SCORED_AT_ONCE)) for start in starts)
        batches = (feeder.batch(dataset.inputs(span), dataset.targets[span]) for span in spans)
        return self._score(self.model, values, batches)

    def admit(self, dataset: Dataset) -> Feeder:
        """Raises BadInput, naming the record, unless the model can take every one."""
        feeder = self._fit_to_first(dataset.form, dataset.inputs([0]), dataset.targets[:1])
        if self.recipe.own_loss is None and feeder.whole_targets:
            outputs = self._outputs(feeder).shape[1]
            if not 0 <= dataset.targets.min() <= dataset.targets.max() < outputs:
                worst = (
                    dataset.targets.max() if dataset.targets.min() >= 0 else dataset.targets.min()
                )
                raise BadInput(f"unknown label {worst}: the model's classes are 0 to {outputs - 1}")
        if dataset.form.encoding == "array" and self.recipe.prepare is None:
            return feeder
        for index in _in_doubt(dataset, feeder):
            (values,), name = dataset.inputs([index]), dataset.name(index)
            if not feeder.require_alike(values, name).isfinite().all():
                raise BadInput(f"{name} is not finite after the recipe's prepare()")
        return feeder

    def admit_stored(self, stock: Stock) -> None:
        """As `admit`, for records that came in under another recipe."""
        form = Form.from_stored(stock.form)
        feeder = self._fit_to_first(form, *form.read(stock.path, [0]))
        if form.encoding != "array":
            for position in sorted(set(range(stock.size)) - set(stock.vacated)):
                (values,), _ = form.read(stock.path, [position])
                feeder.require_alike(values, f"record {position + 1}")

    def _fit_to_first(self, form: Form, inputs: Any, targets: NDArray[Any]) -> Feeder:
        feeder = Feeder.fit(self.recipe, self.model, form, inputs[0])
        feeder.try_record(self.model, inputs, targets)
        return feeder

    @property
    def _classifies(self) -> bool:
        return self.recipe.own_loss is None or bool(self.recipe.classes)

    @cached_property
    def measure(self) -> str:
        if self.recipe.metric is not None:
            return "metric"
        return "accuracy" if self._classifies else "loss"

    def fit(self, stock: Stock) -> Feeder:
        """Raises BadInput unless the model can take the block's records."""
        form = Form.from_stored(stock.form)
        if form in self._feeders and form.encoding == "array":  # Other forms state no shape.
            return self._feeders[form]
        (first,), _ = form.read(stock.path, [0])
        if form not in self._feeders:
            self._feeders[form] = Feeder.fit(self.recipe, self.model, form, first)
        return self._feeders[form].shaped_for(first)

    def class_count(self, stock: Stock) -> int:
        """A lone output is the second of two classes."""
        return max(2, self._outputs(self.fit(stock)).numel())

    def targets(self, stock: Stock) -> Floats:
        form, rows = Form.from_stored(stock.form), []
        for start in range(0, stock.size, _SCORED_AT_ONCE):
            _, found = form.read(stock.path, range(start, min(stock.size, start + _SCORED_AT_ONCE)))
            found = found.reshape(len(found), -1)
            rows.append(found[:, :: 1 + found.shape[1] // _TARGET_VALUES].astype(np.float32))
        return np.concatenate(rows)

    def _outputs(self, feeder: Feeder) -> Tensor:
        with torch.no_grad(), evaluating(self.model):
            output: Tensor = self.model(feeder.synthetic(1)[0])
        return output

    @torch.no_grad()
    def _score(self, module: nn.Module, values: Floats, batches: Iterator[Batch]) -> Scores:
        parameters = list(weights.trainable(self.model).values())
        weights.load_weights(parameters, torch.from_numpy(values))
        finite = all(bool(each.isfinite().all()) for each in parameters)
        found: list[_Judged] = []
        settled = 0
        with self.recipe.blamed("failed to score a model"), evaluating(module):
            for inputs, targets in batches:
                pieces = (torch.split(each, _SCORED_AT_ONCE) for each in (inputs, targets))
                found += (
                    map(partial(self._judge, module), *pieces, strict=True) if len(inputs) else []
                )
                if len(found) - settled >= _RESULTS_GATHERED:
                    # Many small results would pin the freed activations between them in the heap.
                    found[settled:], settled = [_gathered(found[settled:])], settled + 1
        nothing = torch.empty(0)
        losses, scores, labels, doubts = _gathered(found or [_Judged(*[nothing] * 4)])
        if not len(labels) == len(losses) > 0:
            return Scores(self.measure, scores.numpy(), losses.numpy(), finite)
        classes = labels.long().numpy(), doubts.numpy()
        return Scores(self.measure, scores.numpy(), losses.numpy(), finite, *classes)

    def _judge(self, module: nn.Module, inputs: Tensor, targets: Tensor) -> _Judged:
        output: Any = module(inputs)
        losses = self.recipe.loss(output, targets)
        scores = (
            torch.as_tensor(self.recipe.metric(output, targets)) if self.recipe.metric else None
        )
        count = len(inputs)
        if count > 1 and (
            losses.numel() != count or (scores is not None and scores.numel() != count)
        ):
            # Not one value a record: a mean, or a broadcast across the batch.
            return _gathered([self._judge(module, inputs[[n]], targets[[n]]) for n in range(count)])
        losses = losses.reshape(count, -1).sum(1)
        if scores is None and self.measure == "accuracy":
            scores = _is_right(output, targets)
        scores = -losses if scores is None else scores.reshape(count, -1).float().mean(1)
        classes = _classes(output, targets) if self._classifies else None
        return _Judged(losses, scores, *classes or [losses[:0]] * 2)


def _in_doubt(dataset: Dataset, feeder: Feeder) -> Iterator[int]:
    """The records to prepare one by one: those of any batch that cannot be passed as a whole."""
    widest = max(1, math.prod(dataset.form.input_shape), math.prod(feeder.shape or ()))
    at_once = 1 + _VALUES_ADMITTED_AT_ONCE // widest
    for start in range(0, len(dataset), at_once):
        span = range(start, min(len(dataset), start + at_once))
        if dataset.form.encoding != "array" or not feeder.prepares_all(dataset.inputs(span)):
            yield from span


def _gathered(parts: Sequence[_Judged]) -> _Judged:
    columns = zip(*parts, strict=True)
    return _Judged(*(torch.cat([each.cpu() for each in column]).float() for column in columns))


def _classes(output: Any, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each record's class and the chance given to its likeliest rival, if it has just one."""
    if not isinstance(output, Tensor) or output.ndim > 2 or not len(output):
        return None
    logits = output.reshape(len(output), -1).float()
    if targets.numel() == len(targets):
        labels = targets.reshape(-1).float().round().long()
    elif targets.shape == logits.shape:
        labels = targets.argmax(1)
    else:
        return None
    if logits.shape[1] == 1:
        logits = nn.functional.pad(logits, (1, 0))
    own = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    return labels, logits.softmax(1).masked_fill(own, 0).amax(1)


def _is_right(output: Tensor, targets: Tensor) -> Tensor:
    if output.numel() == len(output):
        return (output.reshape(-1) > 0) == (targets.reshape(-1) > 0.5)
    wanted = targets.argmax(1) if targets.shape == output.shape else targets
    predicted = output.argmax(1)
    return predicted == wanted.reshape(predicted.shape)
