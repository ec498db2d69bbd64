"""A model that cannot be trained privately is refused with its cause and fix."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edge_agent.errors import BadInput
from edge_agent.training.clipping import choose_clipper
from tests.edge_agent.training.clipping import zoo
from tests.edge_agent.training.clipping.zoo import DEVICE, Case, Net


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x


def weighted_mean(output, target):
    return F.cross_entropy(output, target, weight=zoo.CLASS_WEIGHTS)


REFUSED = {
    "batch norm without statistics": (
        zoo.after_conv(lambda: nn.BatchNorm2d(4, track_running_stats=False)),
        "BatchNorm2d layer '1'.*GroupNorm",
    ),
    "functional batch norm": (
        zoo.square(lambda m, x: F.batch_norm(m.a(x), None, None, training=True), (3, 6)),
        "depends on the other records",
    ),
    "mean over the batch": (
        zoo.square(lambda m, x: m.a(x - x.mean(0))),
        "output depends on the other records",
    ),
    "mixing behind dropout": (
        zoo.square(lambda m, x: F.dropout(m.a(x + x.roll(1, 0)), 0.2)),
        "output depends on the other records",
    ),
    "attention across the batch": (
        Case(lambda: zoo.headed(nn.TransformerEncoderLayer(8, 2, 16)), (4, 8)),
        "batch_first=True",
    ),
    "buffer that follows records": (
        Case(lambda: nn.Sequential(RunningMean(), zoo.mlp())),
        "changes 0.mean",
    ),
    "max_norm": (zoo.embedding(max_norm=1.0), "remove max_norm"),
    "class weights under a mean": (Case(zoo.mlp, loss=weighted_mean), "reduction='none'"),
    "class weights under a mean, with dropout": (
        Case(lambda: nn.Sequential(nn.Dropout(), zoo.mlp()), loss=weighted_mean),
        "reduction='none'",
    ),
    "loss that broadcasts": (
        Case(lambda: nn.Linear(6, 1), loss=lambda out, y: (out - y) ** 2),
        "same shape",
    ),
    "loss per class": (Case(zoo.mlp, loss=lambda out, y: out.sum(0)), "one value per record"),
    "loss that is no tensor": (Case(zoo.mlp, loss=lambda out, y: 1.0), "is float"),
    "loss without a gradient": (Case(zoo.mlp, loss=lambda out, y: out.detach()), "detach"),
    "loss that raises": (Case(lambda: nn.Linear(6, 2)), "loss fails.*out of bounds"),
    "wrong record shape": (Case(zoo.mlp, (5,)), r"fails on records of shape \[5\]"),
    "all frozen": (Case(lambda: zoo.mlp().requires_grad_(False)), "nothing to train"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal_names_the_cause(name):
    case, message = REFUSED[name]
    with pytest.raises(BadInput, match=message):
        case.prepare()


def test_lazy_layers_are_refused():
    with pytest.raises(BadInput, match="lazy layers"):
        choose_clipper(nn.LazyLinear(3), zoo.cross_entropy, *Case(zoo.mlp).batch(4))


def test_a_refusal_leaves_the_buffers_as_they_were():
    model = nn.Sequential(RunningMean(), zoo.mlp()).to(DEVICE)
    with pytest.raises(BadInput):
        choose_clipper(model, zoo.cross_entropy, *Case(zoo.mlp).batch(4))
    assert not model[0].mean.any()


def test_a_record_that_rewrites_a_weight_stops_the_run_and_leaves_no_trace():
    def forward(model, x):
        if x.max() > 50:
            model.a.bias.data.copy_(x[0, :3])
        return model.a(x)

    case = Case(lambda: Net(forward, a=nn.Linear(6, 3)))
    model, clipper = case.prepare()
    bias = model.a.bias.detach().clone()
    inputs, targets = case.batch(3)
    inputs[1] = 100
    with pytest.raises(BadInput, match=r"changes a\.bias"):
        clipper.clipped_sum(inputs, targets, 1.0)
    assert torch.equal(model.a.bias, bias)


def test_choosing_sets_the_mode_and_leaves_torchs_generator_alone():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(6), zoo.mlp()).to(DEVICE).eval()
    batch = Case(zoo.mlp).batch(4)
    state = torch.get_rng_state()
    choose_clipper(model, zoo.cross_entropy, *batch)
    assert [layer.training for layer in model] == [True, False, True]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("clip_norm", [0.0, -1.0, torch.inf, torch.nan])
def test_the_clipping_norm_must_be_positive_and_finite(clip_norm):
    case = Case(zoo.mlp)
    with pytest.raises(ValueError, match="clipping norm"):
        case.prepare()[1].clipped_sum(*case.batch(2), clip_norm)


def test_records_of_a_type_that_the_model_cannot_take_are_refused_not_dropped():
    case = Case(zoo.mlp)
    inputs, targets = case.batch(3)
    with pytest.raises(BadInput, match=r"torch\.uint8 records of shape \[6\]"):
        case.prepare()[1].clipped_sum(inputs.to(torch.uint8), targets, 1.0)


def test_records_of_another_shape_that_the_model_can_take_are_trained_on():
    case = Case(lambda: Net(lambda m, x: m.a(x).mean(1), a=nn.Linear(6, 3)), (2, 6))
    model, clipper = case.prepare()
    inputs, targets = Case(case.build, (5, 6)).batch(3)
    expected = zoo.reference(model, case.loss, inputs, targets, 1.0)
    assert zoo.relative_error(clipper.clipped_sum(inputs, targets, 1.0), expected) < 1e-5
