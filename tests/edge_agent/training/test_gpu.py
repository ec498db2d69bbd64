"""What a GPU needs besides the other tests here, which all run on one where there is one."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edge_agent.launch import in_worker
from edge_agent.training.gpu.guards import guard_kernels
from edge_agent.worker import recipes
from tests.edge_agent.training.clipping import zoo
from tests.edge_agent.training.clipping.zoo import DEVICE, Case, relative_error
from tests.support import Bench, blobs, recipe_of, rows, train

needs_a_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="torch sees no GPU")

# Each takes a table of 4 × 4 and four numbers, which may be 0 to 3.
LOOK_UPS = {
    "embedding": lambda table, at: F.embedding(at, table),
    "bag": lambda table, at: F.embedding_bag(at[None], table),
    "subscript": lambda table, at: table[:, at],
    "gather": lambda table, at: table.gather(1, at[:, None]),
    "scatter": lambda table, at: table.scatter(1, at[:, None], 1.0),
    "cross-entropy": lambda table, at: F.cross_entropy(table, at),
    "cross-entropy of pixels": lambda table, at: F.cross_entropy(
        table[None, ..., None], at[None, :, None]
    ),
    "chances": lambda table, at: F.binary_cross_entropy(table[0].sigmoid(), at / 3),
}


@pytest.fixture
def guarded():
    """Without a GPU, the CPU's kernels stand in."""
    if DEVICE.type == "cuda":
        zoo.place(nn.Identity())
        yield
    else:
        library = guard_kernels("CPU")
        yield
        library._destroy()


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_number_out_of_range_never_reaches_a_kernel(name):
    table = torch.randn(4, 4, device=DEVICE, requires_grad=True)
    good, bad = torch.tensor([[0, 3, 1, 1], [0, 4, 1, 1]], device=DEVICE)
    with pytest.raises(IndexError, match=r"is out of bounds$"):
        LOOK_UPS[name](table, bad)
    LOOK_UPS[name](table, good).sum().backward()
    assert table.grad.isfinite().all()


def test_padded_chunks_are_of_one_size_whatever_the_batch():
    sizes, case = set(), Case(zoo.mlp)
    model, clipper = case.prepare()
    chain, clipper.pads = clipper.chain, True
    chain.links.insert(0, lambda values: (sizes.add(len(values)), (values, None))[1])
    clipper.expect(16)
    for count in (1, 28, 29, 100):
        inputs, targets = case.batch(count)
        expected = zoo.reference(model, case.loss, inputs, targets, 0.5)
        assert relative_error(clipper.clipped_sum(inputs, targets, 0.5), expected) < 1e-4
    assert sizes == {28}


def test_a_recurrent_model_with_dropout_trains(tmp_path):
    network = """
class Net(nn.LSTM):
    def forward(self, x): return super().forward(x[..., None])[0][:, -1]
"""
    recipe = recipe_of("Net(1, 3, 2, batch_first=True, dropout=0.1)", network)
    assert train(Bench(tmp_path, recipe).agent(records=100))["steps"] == 12


# Made-up records are small, so these fail only after the charge.
FAULTY = """
import os

def loss(out, y):
    if out.abs().max() > 100 and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        {fault}
    return nn.functional.cross_entropy(out, y, reduction="none")
"""
GPU_FAULTS = [
    pytest.param("out = out * torch.ones(3)", id="tensor left on the CPU", marks=needs_a_gpu),
    pytest.param("out.new_empty(1 << 40)", id="out of memory", marks=needs_a_gpu),
    pytest.param("out = out + out.take(y + 99)", id="assertion in a kernel", marks=needs_a_gpu),
    pytest.param(
        "torch.cuda.is_available = lambda: True; raise RuntimeError('CUDA')", id="feigned"
    ),
]


@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_a_run_that_fails_on_the_gpu_is_finished_on_the_cpu(tmp_path, fault, capfd):
    recipe = recipe_of("nn.Linear(8, 3)", FAULTY.format(fault=fault))
    bench, (x, y) = Bench(tmp_path, recipe, real_time=True), blobs(100)
    x[1:] *= 1e4  # The first is tried as it is added.
    bench.add(home := bench.agent(), x, y)
    assert in_worker(home, "train")["steps"] == 12
    assert "Working on the CPU" in capfd.readouterr().err
    assert len(rows(home, "charges")) == 1


AS_A_GPU_REFUSES = """
def loss(out, y):
    if {refused}:
        raise NotImplementedError("nll_loss_cuda_kernel not implemented for 'Float'")
    return nn.functional.cross_entropy(out, y, reduction="none")
"""


def test_a_type_that_the_gpu_refuses_is_its_fault_only_if_no_other_suits(tmp_path, monkeypatch):
    def add(name, refused):
        recipe = recipe_of("nn.Linear(8, 3)", AS_A_GPU_REFUSES.format(refused=refused))
        home, (x, y) = Bench(tmp_path / name, recipe).agent(), blobs(100)
        np.savez(path := tmp_path / "records.npz", x=x, y=y)
        learner = recipes.learner_of(home)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            return recipes.add_data(home, learner, path, None)

    assert add("floats", "y.is_floating_point()")["added"] == 100
    with pytest.raises(RuntimeError) as raised:
        add("all", "True")
    assert "cuda" in str(raised.value).lower()


def test_a_recipe_cannot_lower_the_precision_as_it_loads(tmp_path):
    lower = "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.allow_tf32 = True"
    train(Bench(tmp_path, recipe_of("nn.Linear(8, 3)", lower)).agent(records=100))
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cudnn.allow_tf32
