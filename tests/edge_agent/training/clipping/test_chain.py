"""Which models are chains, and what only a chain can get wrong. `test_exactness` has the rest."""

import random
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edge_agent.training.clipping import links
from edge_agent.training.clipping.patches import Window
from tests.edge_agent.training.clipping import zoo
from tests.edge_agent.training.clipping.zoo import DEVICE, Case, reference, relative_error


def hooked():
    model = zoo.mlp()
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


NO_CHAINS = {
    "skip connection": zoo.square(lambda m, x: m.a(x) + x),
    "two branches": zoo.square(lambda m, x: (m.a(x), m.b(x))[1]),
    "layer used twice": zoo.square(lambda m, x: m.a(m.a(x))),
    "detached": zoo.square(lambda m, x: m.b(m.a(x).detach())),
    "weight from elsewhere": zoo.square(lambda m, x: F.linear(m.a(x), torch.eye(6, device=DEVICE))),
    "rarely by chance": zoo.square(lambda m, x: m.a(x) if random.random() < 1 else m.b(x)),
    "hook": Case(hooked),
    "other layer in training": zoo.square(
        lambda m, x: F.dropout(m.a(x) if m.training else m.b(x), training=m.training)
    ),
    "smoothed labels": Case(zoo.mlp, loss=partial(zoo.cross_entropy, label_smoothing=1e-4)),
    "ignored class": Case(zoo.mlp, loss=partial(zoo.cross_entropy, ignore_index=7)),
    "class weights": Case(
        zoo.mlp, loss=partial(zoo.cross_entropy, weight=torch.ones(3, device=DEVICE))
    ),
    "changed labels": Case(zoo.mlp, loss=lambda out, y: zoo.cross_entropy(out, y.clamp(max=2))),
    "labels changed in place": Case(zoo.mlp, loss=lambda out, y: zoo.cross_entropy(out, y.abs_())),
    "scaled loss": Case(zoo.mlp, loss=lambda out, y: 1.0001 * zoo.cross_entropy(out, y)),
    "float64": Case(zoo.mlp, dtype=torch.float64),
}


@pytest.mark.parametrize("name", zoo.CHAINS)
def test_a_line_of_plain_layers_is_a_chain(name):
    assert zoo.CHAINS[name].prepare()[1].chain


@pytest.mark.parametrize("name", NO_CHAINS)
def test_anything_else_is_not_however_close_its_gradients(name):
    _, clipper = NO_CHAINS[name].prepare()
    assert (clipper.name, clipper.chain) == ("one pass", None)


def test_dropout_equals_autograd_under_the_same_masks():
    # In place as the chain's is, since a GPU draws other masks when it is not.
    layers = nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 40), nn.Dropout(0.3, inplace=True)
    case = Case(lambda: zoo.headed(*layers))
    model, clipper = case.prepare()
    assert clipper.chain
    assert model[3].training
    clipper.pads = False
    inputs, targets = case.batch(9)
    torch.manual_seed(1)
    found = clipper.clipped_sum(inputs, targets, 1e4)
    torch.manual_seed(1)
    expected = torch.autograd.grad(case.loss(model(inputs), targets).sum(), [*model.parameters()])
    assert relative_error(found, nn.utils.parameters_to_vector(expected)) < 1e-5


def faint_records(width, **options):
    """So faint that the rounding of tanh decides which ReLUs are on."""
    layers = nn.Linear(6, width, bias=False), nn.Tanh(), nn.Linear(width, 16), nn.ReLU()
    case = Case(lambda: zoo.headed(*layers), **options)
    model, clipper = case.prepare()
    nn.init.zeros_(model[2].bias)
    inputs, targets = case.batch(1)
    return clipper, 1e-9 * inputs.repeat(256, 1), targets.repeat(256)


@pytest.mark.parametrize("width", [64, 512])
def test_how_a_record_is_rounded_does_not_depend_on_how_many_there_are(width):
    clipper, inputs, targets = faint_records(width)
    assert clipper.chain
    for count in (2**power for power in range(1, 9)):
        sums = [clipper.clipped_sum(inputs[:n], targets[:n], 1.0) for n in (count, count - 1)]
        assert torch.dist(*sums) < 1.001


def test_how_a_record_is_rounded_does_not_depend_on_a_bad_one_in_its_chunk():
    smoothed = partial(zoo.cross_entropy, label_smoothing=0.1)
    clipper, inputs, targets = faint_records(512, loss=smoothed)
    assert (clipper.name, clipper.chain) == ("one pass", None)
    targets[0] = 99
    sums = [clipper.clipped_sum(inputs[n:30], targets[n:30], 1.0) for n in (0, 1)]
    assert torch.dist(*sums) < 0.001
    assert clipper.dropped == 1


def test_a_chain_that_disagrees_with_autograd_is_not_used(monkeypatch):
    monkeypatch.setattr(links, "cross_entropy_backprops", lambda scores, _: scores.softmax(1))
    _, clipper = Case(zoo.mlp).prepare()
    assert (clipper.name, clipper.chain) == ("one pass", None)


def test_records_of_another_shape_do_not_take_the_chain():
    case = zoo.square(lambda m, x: m.a(x) if x.dim() == 2 else m.b(x))
    model, clipper = case.prepare()
    assert clipper.chain
    inputs, targets = case.batch(5)
    expected = reference(model, case.loss, inputs[:, None], targets, 1.0)
    assert relative_error(clipper.clipped_sum(inputs[:, None], targets, 1.0), expected) < 1e-5


@pytest.mark.parametrize(("label", "dropped"), [(3, 1), (-1, 1), (-100, 0)])
def test_a_label_that_is_no_class_contributes_zero(label, dropped):
    _, clipper = Case(zoo.mlp).prepare()
    inputs, targets = Case(zoo.mlp).batch(5)
    targets[0] = label
    found = clipper.clipped_sum(inputs, targets, 1.0)
    assert relative_error(found, clipper.clipped_sum(inputs[1:], targets[1:], 1.0)) < 1e-5
    assert clipper.dropped == dropped


@pytest.mark.parametrize(("stride", "size"), list(product((1, 2), (2, 5, 6))))
def test_among_equal_values_pooling_picks_the_one_that_torch_picks(stride, size):
    images = torch.randint(2, (9, 3, size, 7)).float()
    across, back_across = links.LargerOfTwo(3, stride)(images)
    found, back = links.LargerOfTwo(2, stride)(across)
    expected = F.max_pool2d(images.requires_grad_(), 2, stride)
    backprops = torch.randint(99, expected.shape).float()
    assert torch.equal(found, expected)
    with torch.no_grad():
        spread = back_across(back(backprops.clone()))
    assert torch.equal(spread, *torch.autograd.grad(expected, images, backprops))


@pytest.mark.parametrize("channels", [1, 3, 8, 40])
def test_cutting_and_folding_patches_equal_torchs_unfold_and_fold(channels):
    images = torch.randint(99, (3, channels, 9, 10)).float()
    pairs = (1, 1), (2, 2), (3, 4), (4, 1)
    for size, stride, padding, dilation in product(pairs, pairs, [(0, 0), (1, 2)], pairs[:2]):
        window = Window(size, stride, padding, dilation)
        expected = F.unfold(images, size, dilation, padding, stride)
        patches = window.cut(images)
        assert torch.equal(patches.reshape(3, -1, channels).mT, _by_position(expected, channels))
        folded = F.fold(expected, (9, 10), size, dilation, padding, stride)
        assert torch.equal(window.fold(patches, images.shape), folded)


def _by_position(unfolded, channels):
    return unfolded.unflatten(1, (channels, -1)).mT.flatten(2)
