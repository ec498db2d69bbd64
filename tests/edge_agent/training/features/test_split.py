"""A backbone and a head together are the model, and a model that cannot be split is left whole."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edge_agent.training.features.split import find_split
from edge_agent.training.feeding import evaluating
from edge_agent.training.recipe import Recipe
from tests.edge_agent.training.clipping.zoo import (
    Case,
    Net,
    encoder,
    reference,
    relative_error,
    with_statistics,
)


def convs(*more):
    norm = with_statistics(nn.BatchNorm2d(16))
    layers = nn.Conv2d(2, 16, 3), norm, nn.ReLU(inplace=True), *more, nn.Conv2d(16, 16, 3)
    return nn.Sequential(*layers, nn.GroupNorm(2, 16)).requires_grad_(False)


def on_images(function, *inside, **parts):
    """`m.body` is frozen, and gives 16 channels of 6×6."""

    def build():
        own = {name: make() for name, make in parts.items()}
        return Net(function, body=convs(*inside), head=nn.Linear(16, 3), **own)

    return Case(build, (2, 10, 10))


def pooled(m, x):
    return m.body(x).mean((2, 3))


def under_no_grad(m, x):
    assert x.dim() == 4
    with torch.no_grad():
        features = F.adaptive_avg_pool2d(m.body(x), 1).view(len(x), -1)
        gain = m.head.weight.norm()
    return m.head(features) * gain


def overwritten_after_use(m, x):
    features = pooled(m, x)
    first = m.head(features + m.head.weight[0])
    features.mul_(3)
    features[:, 0] = 1
    return first + m.head(features)


def overwritten_by_the_head(m, x):
    features = pooled(m, x)
    features += m.head.weight[0]
    return m.head(features)


def overwritten_through_a_view(m, x):
    features = pooled(m, x)
    features[:, :4].clamp_(max=50)
    return m.head(features)


def masked_words(m, tokens):
    present = tokens != 0
    encoded = m.body(m.words(tokens)) * present.unsqueeze(2)
    return m.head(encoded.mean(1)) + m.own(tokens).mean(1) * present[:, :1]


def words():
    frozen = {"words": nn.Embedding(7, 8), "body": encoder(dropout=0.0)}
    frozen = {name: part.requires_grad_(False) for name, part in frozen.items()}
    return Net(masked_words, head=nn.Linear(8, 3), own=nn.Embedding(7, 3), **frozen)


def spectrum(m, x):
    return m.head(torch.fft.rfft(x).abs().log1p()[:, :512].unflatten(1, (8, -1)).mean(2))


def frozen_linear():
    return nn.Linear(3, 3).requires_grad_(False)


# With the number of features that a record has.
SPLIT = {
    "custom forward": (on_images(lambda m, x: m.head(pooled(m, x))), 16),
    "sequential": (
        Case(
            lambda: nn.Sequential(convs(), nn.MaxPool2d(3), nn.Flatten(), nn.Linear(64, 3)),
            (2, 10, 10),
        ),
        64,
    ),
    "no_grad": (on_images(under_no_grad), 16),
    "weights used first": (
        on_images(lambda m, x: m.head.bias.exp() * m.head(pooled(m, x))),
        16,
    ),
    "two backbones": (
        on_images(lambda m, x: m.head(pooled(m, x)) + m.head(m.b(x).amax((2, 3))), b=convs),
        32,
    ),
    "input reaches the head": (
        on_images(lambda m, x: m.head(pooled(m, x)) + m.b(x)[:, 0, 0], b=lambda: nn.Linear(10, 3)),
        216,
    ),
    "frozen after the head": (
        on_images(lambda m, x: m.b(m.head(pooled(m, x))), b=frozen_linear),
        16,
    ),
    "overwritten after use": (on_images(overwritten_after_use), 32),
    "overwritten by the head": (on_images(overwritten_by_the_head), 16),
    "input overwritten": (on_images(lambda m, x: m.head(pooled(m, x.mul_(2)))), 16),
    "masks and tokens": (Case(words, (20,), tokens=True), 29),
    "no frozen parameter": (Case(lambda: Net(spectrum, head=nn.Linear(8, 3)), (1024,)), 8),
    "bfloat16": (
        Case(on_images(lambda m, x: m.head(pooled(m, x))).build, (2, 10, 10), dtype=torch.bfloat16),
        16,
    ),
}

WHOLE = {
    "nothing frozen": Case(lambda: nn.Linear(6, 3)),
    "too little to save": Case(lambda: nn.Sequential(frozen_linear(), nn.Linear(3, 3)), (3,)),
    "not a prefix": on_images(lambda m, x: m.head(pooled(m, m.b(x))), b=lambda: nn.Conv2d(2, 2, 1)),
    "dropout first": on_images(lambda m, x: m.head(pooled(m, F.dropout(x, 0.1, m.training)))),
    "noise first": on_images(lambda m, x: m.head(pooled(m, x + torch.randn_like(x)))),
    "noise from the CPU": on_images(lambda m, x: m.head(pooled(m, x + torch.rand(10).to(x) / 1e6))),
    "python's chance": on_images(
        lambda m, x: m.head(pooled(m, x.flip(3) if random.random() < 1e-6 else x))
    ),
    "branch on a record": on_images(lambda m, x: m.head(pooled(m, x / 255 if x.max() > 50 else x))),
    "branch on a weight": on_images(
        lambda m, x: m.head(pooled(m, x if m.head.bias.max() < 50 else -x))
    ),
    "backbone differs in eval": on_images(lambda m, x: m.head(pooled(m, x * (1 + m.training)))),
    "overwritten through a view": on_images(overwritten_through_a_view),
}


def split_of(case):
    model, _ = case.prepare()
    return model, find_split(model, case.loss, *case.batch(4))


@pytest.mark.parametrize("name", SPLIT)
def test_features_through_the_head_equal_records_through_the_model(name):
    case, width = SPLIT[name]
    model, split = split_of(case)
    assert (split.backbone.width, split.clipper.name) == (width, "one pass")
    inputs, targets = case.batch(7)
    features = split.backbone(inputs)
    untouched, tolerance = features.clone(), 3e-2 if case.dtype.itemsize == 2 else 1e-4
    for parameter in split.head.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    for clip_norm in (0.05, 1e4):
        found = split.clipper.clipped_sum(features, targets, clip_norm)
        expected = reference(model, case.loss, inputs, targets, clip_norm)
        assert relative_error(found, expected) < tolerance
    with torch.no_grad(), evaluating(model), evaluating(split.head):
        assert relative_error(split.head(features), model(inputs.clone())) < tolerance
    assert torch.equal(features, untouched)


@pytest.mark.parametrize("name", WHOLE)
def test_a_model_with_no_fixed_start_worth_keeping_is_left_whole(name):
    model, split = split_of(WHOLE[name])
    assert split is None
    assert model.training


def test_dropout_in_the_head_stays_random_in_training_and_off_in_scoring():
    case = on_images(lambda m, x: m.head(m.b(pooled(m, x))), b=lambda: nn.Dropout(0.5, True))
    model, split = split_of(case)
    assert split.clipper.name == "one pass"
    inputs, targets = case.batch(1)
    features = split.backbone(inputs)
    kept = [split.clipper.clipped_sum(features, targets, 1.0)[:16] != 0 for _ in range(50)]
    assert 0.4 < torch.stack(kept).float().mean() < 0.6
    assert len(torch.stack(kept).unique(dim=0)) > 40
    with torch.no_grad(), evaluating(model), evaluating(split.head):
        assert relative_error(split.head(features), model(inputs)) < 1e-5


def test_features_end_where_a_frozen_dropout_begins():
    body = nn.Sequential(convs(), nn.MaxPool2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(64, 9))
    case = Case(lambda: nn.Sequential(body.requires_grad_(False), nn.Linear(9, 3)), (2, 10, 10))
    assert split_of(case)[1].backbone.width == 64


def test_a_bare_squeeze_and_a_dict_of_outputs_keep_their_form():
    case = on_images(lambda m, x: {"scores": m.head(pooled(m, x))})
    case.loss = lambda output, y: F.cross_entropy(output["scores"], y, reduction="none")
    squeezed = on_images(lambda m, x: m.head(pooled(m, x).squeeze()))
    for each, scores in ((case, lambda output: output["scores"]), (squeezed, lambda out: out)):
        model, split = split_of(each)
        inputs, _ = each.batch(5)
        for count in (1, 5):
            found = scores(split.head(split.backbone(inputs[:count])))
            assert torch.allclose(found, scores(model(inputs))[:count], atol=1e-5)


def test_the_scattering_recipe_has_features_that_bear_a_shift_and_tell_angles_apart():
    recipe = Recipe.from_file(Path(__file__).parents[4] / "configs/recipes/fashion_scattering.py")
    model, labels = recipe.build(), torch.tensor([0, 1, 0, 1])
    split = find_split(model, recipe.loss, torch.rand(4, 1, 28, 28), labels)
    stripes = (0.75 * torch.pi * torch.arange(29.0)).cos().expand(28, 29)
    upright, shifted, level = model[0](
        torch.stack([stripes[:, :28], stripes[:, 1:], stripes[:, :28].T]).unsqueeze(1)
    )
    assert split.backbone.width == upright.numel() == 81 * 7 * 7
    assert (upright - shifted).norm() < (upright - level).norm() / 2
    assert upright.flatten(1)[1:9].mean(1).argmax() == 4
    assert level.flatten(1)[1:9].mean(1).argmax() == 0


def test_a_records_features_cannot_depend_on_its_neighbours():
    case = on_images(lambda m, x: m.head(pooled(m, x + (x.max() - 50).relu())))
    _, split = split_of(case)
    inputs, _ = case.batch(6)
    before = split.backbone(inputs)
    inputs[0] = 1000
    assert torch.equal(split.backbone(inputs)[1:], before[1:])
