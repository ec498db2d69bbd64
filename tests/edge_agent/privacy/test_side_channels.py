"""Ways round the noise: nothing that the hub sees may turn on one record by any other route."""

import numpy as np
import pytest
import torch
from PIL import Image

from edge_agent.agent import data, enrol
from edge_agent.codec.lattice import Point
from edge_agent.errors import BadInput
from edge_agent.hub.publishing import Optimiser, publish
from edge_agent.learning import Stock
from edge_agent.node import versions
from edge_agent.training.feeding import Feeder
from edge_agent.worker import recipes
from store import models, schema
from tests.support import Bench, add_file, blobs, recipe_of, settle, slots, train

ANY_PICTURE = recipe_of(
    "nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())",
    "CLASSES = ['cat', 'dog', 'owl']",
    "def prepare(picture): return picture.expand(3, -1, -1)",
)
AVERAGING = recipe_of(
    "nn.Sequential(nn.AdaptiveAvgPool3d((1, 6, 6)), nn.Flatten(), nn.Linear(36, 2))",
    "CLASSES = ['cat', 'dog']",
)
BY_ROWS = recipe_of(
    "nn.Sequential(nn.Linear(6, 1), nn.Flatten(), nn.AdaptiveAvgPool1d(2))",
    "CLASSES = ['cat', 'dog']",
    "def prepare(picture): return picture.reshape(-1, 6)",
)


def suiting(shift):
    """The weights that are right where every label is moved on by `shift`."""
    return np.r_[np.roll(np.eye(3, 8), shift, axis=0).ravel(), 0, 0, 0].astype("f4")


def send(bench, agent, values, start=None):
    """A new version, as a delta from `start` if that is given. Returns whether it was taken."""
    with bench.hub.write() as tx:
        old = versions.load(tx, models.newest(tx))
        point = Point.nearest(old.layout, old.steps, values)
        if start is not None:
            tx.update(schema.members, {}, held_version=start)
        publish(bench.hub, tx, point, Optimiser.at_rest(values), 1, "")
    bench.carry(bench.hub, agent)
    settle(agent)
    return slots(agent)["global"] == slots(bench.hub)["global"]


def test_a_delta_from_an_old_version_does_not_tell_which_is_deployed(tmp_path):
    (x, y), deployed, taken = blobs(200), [], []
    for shift in (0, 1):
        bench = Bench(tmp_path / str(shift))
        agent = bench.agent()
        bench.add(agent, x, (y + shift) % 3)
        for values in [suiting(0), *[suiting(1)] * 5]:
            assert send(bench, agent, values)
            bench.carry(agent, bench.hub)
        deployed.append(slots(agent)["deployed"])
        taken.append(send(bench, agent, suiting(0), start=1))
    assert deployed == [1, 6]
    assert taken == [False, False]


def write_pictures(folder, size=6, first="RGB", others="RGB"):
    (folder / "cat").mkdir(parents=True)
    for number in range(4):
        pixels = np.random.default_rng(number).integers(256, size=(size, size, 3), dtype=np.uint8)
        picture = Image.fromarray(pixels).convert(others if number else first)
        picture.save(folder / "cat" / f"{number}.png")
    return folder


def fed(home):
    """What the model is given of each block."""
    with home.read() as tx:
        stocks = Stock.all_present(home.paths.records, tx)
    route, _ = recipes.learner_of(home).examine(stocks)
    return [next(each.batches(np.arange(each.stock.size)))[0] for each in route.sources]


def test_one_grey_picture_does_not_turn_the_others_grey(tmp_path):
    bench, others = Bench(tmp_path, ANY_PICTURE), []
    for first in ("RGB", "L"):
        home = bench.agent(first)
        add_file(home, write_pictures(tmp_path / f"{first}-pictures", first=first))
        others.append(fed(home)[0][1:])
    assert torch.equal(*others)


def test_grey_is_chosen_where_colour_would_count_as_three_records(tmp_path):
    model = "nn.Sequential(nn.Flatten(0, 1), nn.Flatten(), nn.Linear(36, 1))"
    loss = "def loss(out, y): return (out[:, 0] - y) ** 2"
    home = Bench(tmp_path, recipe_of(model, loss, "CLASSES = ['cat', 'dog']")).agent()
    add_file(home, write_pictures(tmp_path / "pictures"))
    assert fed(home)[0].shape == (4, 1, 6, 6)


@pytest.mark.parametrize(("mode", "rows"), [("L", 6), ("RGB", 18)])
def test_a_model_that_takes_grey_or_colour_gets_pictures_as_they_are(tmp_path, mode, rows):
    home = Bench(tmp_path, BY_ROWS).agent()
    add_file(home, write_pictures(tmp_path / "alike", first=mode, others=mode))
    assert fed(home)[0].shape == (4, rows, 6)
    with pytest.raises(BadInput, match="must make them alike"):
        add_file(home, write_pictures(tmp_path / "mixed", first="L"))


def test_the_first_picture_of_an_earlier_releases_block_does_not_decide_for_the_others(tmp_path):
    bench, batches = Bench(tmp_path, BY_ROWS), []
    for first in ("L", "RGB"):
        home = bench.agent(first)
        with pytest.MonkeyPatch.context() as earlier_release:
            earlier_release.setattr(Feeder, "_tells_grey_from_colour", lambda *_: False)
            add_file(home, write_pictures(tmp_path / f"{first}-pictures", first=first))
        with home.write() as tx:
            (block,) = tx.all(schema.blocks)
            form = {key: value for key, value in block.form.items() if key != "keeps_grey"}
            tx.update(schema.blocks, {}, form=form)
        batches += fed(home)
    assert [each.shape for each in batches] == [(4, 18, 6)] * 2
    assert torch.equal(*(each[1:] for each in batches))


def test_one_colour_picture_does_not_turn_the_others_to_colour(tmp_path):
    model = "nn.Sequential(nn.Flatten(), nn.Linear(36, 2))"
    summing = "def prepare(picture): return picture.sum(0)"
    bench, others = Bench(tmp_path, recipe_of(model, summing, "CLASSES = ['cat', 'dog']")), []
    for first in ("RGB", "L"):
        home = bench.agent(first)
        add_file(home, write_pictures(tmp_path / f"{first}-pictures", first=first, others="L"))
        others.append(fed(home)[0][1:])
    assert torch.equal(*others)


def test_a_model_that_averages_channels_takes_grey_and_colour_together(tmp_path):
    home = Bench(tmp_path, AVERAGING).agent()
    add_file(home, write_pictures(tmp_path / "mixed", first="L"))
    assert fed(home)[0].shape == (4, 3, 6, 6)


@pytest.mark.parametrize("widened", ["x - torch.ones(3, 1, 1)", "x.expand(-1, 3, 6, 6)"])
def test_a_model_that_copies_grey_for_itself_takes_grey_and_colour_together(tmp_path, widened):
    layer = f"class Wide(nn.Module):\n def forward(self, x): return {widened}"
    model = "nn.Sequential(Wide(), nn.Conv2d(3, 2, 6), nn.Flatten())"
    home = Bench(tmp_path, recipe_of(model, layer, "CLASSES = ['cat', 'dog']")).agent()
    add_file(home, write_pictures(tmp_path / "mixed", first="L"))
    assert fed(home)[0].shape == (4, 3, 6, 6)


def test_a_model_that_forgets_early_rows_gets_grey_pictures_as_they_are(tmp_path):
    layer = (
        "class Last(nn.LSTM):\n"
        " def forward(self, x): return super().forward(x.flatten(1, 2))[0][:, -1]"
    )
    recipe = recipe_of("Last(48, 2, batch_first=True)", layer, "CLASSES = ['cat', 'dog']")
    home = Bench(tmp_path, recipe).agent()
    add_file(home, write_pictures(tmp_path / "grey", 48, first="L", others="L"))
    assert fed(home)[0].shape == (4, 1, 48, 48)


@pytest.mark.parametrize("draw", ["torch.rand(())", "numpy.random.random()", "random.random()"])
def test_chance_in_prepare_does_not_decide_between_grey_and_colour(tmp_path, draw):
    flipping = f"def prepare(picture): return picture.flip(-1) if {draw} < 0.5 else picture"
    home = Bench(tmp_path, f"{AVERAGING}\nimport numpy, random\n{flipping}").agent()
    add_file(home, write_pictures(tmp_path / "mixed", first="L"))
    batches = [fed(home)[0] for _ in range(12)]
    assert {each.shape for each in batches} == {(4, 3, 6, 6)}
    assert not all(torch.equal(each, batches[0]) for each in batches)


@pytest.mark.parametrize("first", ["L", "RGB"])
def test_a_new_recipe_is_refused_if_it_would_leave_out_part_of_a_block(tmp_path, first):
    home = Bench(tmp_path / "old", AVERAGING).agent()
    add_file(home, write_pictures(tmp_path / "pictures", first=first))
    new = Bench(tmp_path / "new", BY_ROWS)
    enrol.init(home, "truck", new.folder / "truck.request")
    if first == "L":
        with pytest.raises(BadInput, match=r"block 1 does not suit.*record 2 has the shape"):
            new.enrol(home)
    else:
        new.enrol(home)
    assert len(fed(home)[0]) == 4


def test_one_block_does_not_decide_the_shape_of_another(tmp_path):
    home = Bench(tmp_path, ANY_PICTURE).agent()
    for size in (6, 8):
        add_file(home, write_pictures(tmp_path / str(size), size))
    assert [each.shape for each in fed(home)] == [(4, 3, 6, 6), (4, 3, 8, 8)]


def test_a_record_that_the_model_fails_on_does_not_stop_training_by_coming_first(tmp_path):
    bench = Bench(tmp_path, recipe_of("nn.Sequential(nn.Embedding(50, 3), nn.Flatten())"))
    home, tokens = bench.agent(), np.array([[2], [99], [3], [4]])
    bench.add(home, tokens[:1], np.zeros(1))
    bench.add(home, tokens, np.zeros(4))
    data.remove(home, 1)
    assert train(home)["records"] == 3


@pytest.mark.parametrize(
    ("seeding", "draw"),
    [
        ("torch.manual_seed(0)", "torch.rand(()).item()"),
        ("import numpy; numpy.random.seed(0)", "numpy.random.random()"),
        ("import random; random.seed(0)", "random.random()"),
    ],
)
def test_a_recipe_cannot_make_its_dropout_and_augmentation_public(tmp_path, seeding, draw):
    prepare = f"def prepare(record): return record + {draw}"
    home = Bench(tmp_path, recipe_of("nn.Linear(8, 3)", seeding, prepare)).agent(records=10)
    assert len({fed(home)[0].sum().item() for _ in range(3)}) > 1
