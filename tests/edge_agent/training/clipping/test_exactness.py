"""Both paths give the clipped sum of the definition, and no record moves it by more than C."""

import gc
import weakref
from itertools import product

import pytest
import torch
from torch import nn

from edge_agent.training.clipping import choose_clipper, gradients
from edge_agent.training.clipping.one_pass import apart
from edge_agent.training.clipping.tape import Tape
from tests.edge_agent.training.clipping import zoo
from tests.edge_agent.training.clipping.zoo import DEVICE, Case, Net, reference, relative_error

CASES = zoo.ONE_PASS | zoo.ONE_AT_A_TIME

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with proj")


@pytest.mark.parametrize("name", CASES)
def test_the_sum_equals_autograd_one_record_at_a_time(name):
    case = CASES[name]
    model, clipper = case.prepare()
    expected_path = "one pass" if name in zoo.ONE_PASS else "one record at a time"
    assert clipper.name == expected_path, clipper.reason
    inputs, targets = case.batch(7)
    untouched = inputs.clone()
    chains = [None, *filter(None, [clipper.chain])]
    for chain, pads, clip_norm in product(chains, (False, True), (0.05, 1e4)):
        clipper.chain, clipper.pads = chain, pads
        found = clipper.clipped_sum(inputs, targets, clip_norm)
        expected = reference(model, case.loss, inputs, targets, clip_norm)
        assert found.dtype == torch.float32
        assert not found.requires_grad
        assert relative_error(found, expected) < (2e-2 if case.dtype.itemsize == 2 else 1e-4)
    assert torch.equal(inputs, untouched)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert clipper.dropped == 0


@pytest.mark.parametrize("name", zoo.ONE_PASS)
def test_a_chunk_of_one_record_stays_on_the_fast_path(name, monkeypatch):
    _, clipper = CASES[name].prepare()
    monkeypatch.delattr(type(clipper), "_add_one_at_a_time")
    found = clipper.clipped_sum(*CASES[name].batch(1), 1e-3)
    assert float(found.norm()) == pytest.approx(1e-3, rel=0.02)


@pytest.mark.parametrize("name", CASES)
def test_no_record_moves_the_sum_by_more_than_the_clipping_norm(name):
    case = CASES[name]
    _, clipper = case.prepare()
    inputs, targets = case.batch(4)
    without = clipper.clipped_sum(inputs[1:], targets[1:], 1.0)
    slack = 2e-2 if case.dtype.itemsize == 2 else 1e-4
    for scale in (0, 1, -1, 99) if case.tokens else (1.0, 1e3, 1e12, 1e30, torch.inf, torch.nan):
        hostile = inputs.clone()
        hostile[0] *= scale
        assert (clipper.clipped_sum(hostile, targets, 1.0) - without).norm() <= 1 + slack


@pytest.mark.parametrize(
    "name", ["mlp", "cnn", "chain, strided", "sequence, ghost", "lstm", "lstm, projected"]
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("pads", [False, True])
def test_a_record_that_is_not_finite_contributes_zero(name, value, pads):
    _, clipper = CASES[name].prepare()
    clipper.pads = pads
    inputs, targets = CASES[name].batch(5)
    inputs[0].view(-1)[0] = value
    found = clipper.clipped_sum(inputs, targets, 1.0)
    assert relative_error(found, clipper.clipped_sum(inputs[1:], targets[1:], 1.0)) < 1e-5
    assert clipper.dropped == 1
    assert not clipper.clipped_sum(inputs[:1], targets[:1], 1.0).any()


def test_a_gradient_too_large_for_float32_contributes_zero():
    case = Case(lambda: nn.Linear(6, 3), loss=lambda out, y: out.sum(1))
    _, clipper = case.prepare()
    inputs, targets = case.batch(1)
    inputs[0, 0] = 1e30
    assert not clipper.clipped_sum(inputs, targets, 1.0).any()


def test_a_record_that_makes_the_model_raise_contributes_zero(caplog):
    _, clipper = CASES["embedding"].prepare()
    inputs, targets = CASES["embedding"].batch(6)
    inputs[0, 3] = targets[1] = 99
    found = clipper.clipped_sum(inputs, targets, 1.0)
    assert relative_error(found, clipper.clipped_sum(inputs[2:], targets[2:], 1.0)) < 1e-5
    assert clipper.dropped == 2
    assert caplog.text.count("IndexError") == 1


def test_positions_that_cancel_cannot_hide_a_gradient_from_the_ghost_norm():
    case = Case(
        lambda: nn.Linear(64, 64, bias=False),
        (2, 64),
        loss=lambda out, y: (out[:, 0] - out[:, 1]).sum(1),
    )
    _, clipper = case.prepare()
    for _ in range(30):
        inputs = 1e5 * torch.randn(1, 1, 64) + torch.randn(1, 2, 64)
        assert clipper.clipped_sum(inputs, torch.zeros(1, dtype=torch.int64), 1.0).norm() <= 1


def test_a_branch_that_mixes_records_and_was_never_checked_cannot_leak():
    case = zoo.square(lambda m, x: m.a(x + x.mean(0)) if x.max() > 50 else m.b(x))
    model, clipper = case.prepare()
    inputs, targets = case.batch(30)
    inputs[0] = 100
    found = clipper.clipped_sum(inputs, targets, 1.0)
    assert relative_error(found, reference(model, case.loss, inputs, targets, 1.0)) < 1e-5


def test_mixing_without_a_branch_that_was_never_checked_cannot_leak():
    case = zoo.square(lambda m, x: m.a(x + (x.max() - 50).relu()))
    _, clipper = case.prepare()
    assert clipper.name == "one pass"
    inputs, targets = case.batch(30)
    inputs[0] = 100
    others = clipper.clipped_sum(inputs[1:], targets[1:], 1.0)
    assert (clipper.clipped_sum(inputs, targets, 1.0) - others).norm() <= 1.0001


def test_a_record_cannot_leave_a_trace_in_a_buffer_or_an_attribute():
    def forward(model, x):
        if x.max() > 50:
            model.offset += x[0]
            model.gain = float(x.max())
        return model.a(x + model.offset) * model.gain

    model = Net(forward, a=nn.Linear(6, 3), gain=1.0)
    model.register_buffer("offset", torch.zeros(6))
    model.to(DEVICE)
    inputs, targets = Case(zoo.mlp).batch(20)
    clipper = choose_clipper(model, zoo.cross_entropy, inputs[:4], targets[:4])
    others = clipper.clipped_sum(inputs[1:], targets[1:], 1.0)
    inputs[0] = 100
    assert (clipper.clipped_sum(inputs, targets, 1.0) - others).norm() <= 1.0001
    assert not model.offset.any()
    assert model.gain == 1.0


def test_a_parameter_used_by_compiled_code_is_not_missed():
    def unseen(model, x):
        with torch._C.DisableTorchFunction():
            return model.a(x)

    case = zoo.square(unseen)
    model, clipper = case.prepare()
    assert "outside torch's Python functions" in clipper.reason
    inputs, targets = case.batch(4)
    found = clipper.clipped_sum(inputs, targets, 1.0)
    assert relative_error(found, reference(model, case.loss, inputs, targets, 1.0)) < 1e-5


def test_dropout_is_on_and_each_record_has_its_own_mask():
    case = Case(
        lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(50, 1, bias=False)),
        (50,),
        loss=lambda out, y: out,
    )
    _, clipper = case.prepare()
    assert clipper.name == "one pass"
    kept = clipper.clipped_sum(torch.ones(400, 50), torch.zeros(400).long(), 1e6) / 2
    assert ((kept > 140) & (kept < 260)).all()


def test_a_transformer_with_dropout_takes_one_pass_and_stays_bounded():
    case = Case(lambda: zoo.headed(zoo.encoder(dropout=0.3)), (5, 8))
    model, clipper = case.prepare()
    assert clipper.name == "one pass", clipper.reason
    assert all(module.training for module in model.modules())
    assert float(clipper.clipped_sum(*case.batch(1), 0.01).norm()) == pytest.approx(0.01, rel=1e-3)


def test_a_bare_squeeze_works_on_one_record():
    def loss(output, target):
        return nn.functional.binary_cross_entropy_with_logits(output, target / 2, reduction="none")

    case = Case(lambda: Net(lambda m, x: m.a(x).squeeze(), a=nn.Linear(6, 1)), loss=loss)
    model, clipper = case.prepare()
    inputs, targets = case.batch(5)
    expected = reference(model.a, lambda out, y: loss(out[:, 0], y), inputs, targets, 0.3)
    assert relative_error(clipper.clipped_sum(inputs, targets, 0.3), expected) < 1e-5


@pytest.mark.parametrize("name", ["cnn", "lstm", "lstm, projected"])
def test_an_empty_batch_gives_zeros(name):
    model, clipper = CASES[name].prepare()
    found = clipper.clipped_sum(*CASES[name].batch(0), 1.0)
    assert torch.equal(found, found.new_zeros(sum(p.numel() for p in model.parameters())))


@pytest.mark.parametrize(
    "name", ["cnn", "chain, strided", "batch norm", "embedding", "lstm", "lstm, projected"]
)
def test_chunks_new_weights_and_the_callers_modes_do_not_disturb_the_sum(name):
    case = CASES[name]
    model, clipper = case.prepare()
    clipper.chunk_records = clipper.chunk_records and 3
    inputs, targets = case.batch(10)
    clipper.clipped_sum(inputs, targets, 1.0)
    for parameter in model.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    expected = reference(model, case.loss, inputs, targets, 1.0)
    buffers = [buffer.clone() for buffer in model.buffers()]
    model.train()
    with torch.no_grad():
        assert relative_error(clipper.clipped_sum(inputs, targets, 1.0), expected) < 1e-4
    assert all(map(torch.equal, model.buffers(), buffers, strict=True))


@pytest.mark.parametrize("name", ["transformer", "cnn", "strided, later", "embedding"])
def test_a_chunk_is_freed_without_the_garbage_collector(name, monkeypatch):
    _, clipper = CASES[name].prepare()
    clipper.chain, clipper.pads = None, False
    tapes, enter = [], Tape.__enter__
    monkeypatch.setattr(Tape, "__enter__", lambda t: (tapes.append(weakref.ref(t)), enter(t))[1])
    gc.disable()
    try:
        clipper.clipped_sum(*CASES[name].batch(3), 1.0)
        assert [tape() for tape in tapes] == [None]
    finally:
        gc.enable()


def test_the_fast_tanh_is_as_close_as_it_claims():
    values = torch.cat([torch.linspace(-20, 20, 100_001), torch.tensor([0, 3e38, -torch.inf])])
    (found,) = apart(lambda record: [record.tanh()], values[None])
    assert 0 < (found - values.double().tanh()).abs().max() < 2e-7


def test_larger_records_get_smaller_chunks():
    small, large = (Case(zoo.cnn, (2, size, size)).prepare()[1] for size in (16, 128))
    assert small.chunk_records > 20 * large.chunk_records


@pytest.mark.parametrize(
    ("method", "wrong"),
    [
        ("add_to", lambda self, total, scales: None),
        ("squared_norms", lambda self: self.inputs.new_zeros(len(self.inputs))),
    ],
)
def test_a_fast_path_that_disagrees_with_autograd_is_not_used(monkeypatch, method, wrong):
    monkeypatch.setattr(gradients.Product, method, wrong)
    _, clipper = CASES["mlp"].prepare()
    assert clipper.name == "one record at a time"
    assert "different gradients" in clipper.reason
