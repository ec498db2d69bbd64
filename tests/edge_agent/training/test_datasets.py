import numpy as np
import pytest
from PIL import Image

from edge_agent.errors import BadInput
from edge_agent.training.datasets import read_dataset
from edge_agent.training.forms import Form
from edge_agent.worker import recipes
from tests.support import RECIPE, Bench, add_file, blobs, recipe_of, rows, train, weights

NAMES = np.array(["cat", "dog", "owl"])
PICTURES = recipe_of(
    "nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 3))",
    "CLASSES = ['owl', 'dog', 'cat']",
)


def evaluate(home, path, label=None):
    return recipes.evaluate(home, recipes.learner_of(home), path, "deployed", label)


def write_csv(path, x, labels, order=range(8), separator=","):
    lines = [["Label", *(f"f{n}" for n in order)]]
    lines += [
        [label, *(repr(float(row[n])) for n in order)] for row, label in zip(x, labels, strict=True)
    ]
    path.write_text("\n".join(separator.join(map(str, line)) for line in lines))
    return path


def write_pictures(folder, mode="L", size=6, classes=("cat", "owl")):
    generator = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(5):
            pixels = generator.integers(256, size=(size, size), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(folder / name / f"{number}.png")
    return folder


def test_every_spelling_of_a_table_is_the_same_records_and_labels(bench, tmp_path):
    home, (x, y) = bench.agent(), blobs(60)
    np.savez(tmp_path / "numbers.npz", x=x, y=y)
    np.savez(tmp_path / "names.npz", x=x.astype(">f8"), y=NAMES[y])
    np.savez(tmp_path / "column.npz", x=np.asfortranarray(x), y=y[:, None].astype(float))
    files = [
        write_csv(tmp_path / "plain.csv", x, NAMES[y]),
        write_csv(tmp_path / "mixed.CSV", x, np.char.upper(NAMES[y]), range(7, -1, -1), ";"),
        write_csv(tmp_path / "positions.csv", x, y),
        *tmp_path.glob("*.npz"),
    ]
    assert [add_file(home, path)["added"] for path in files] == [60, 0, 0, 0, 0, 0]
    assert len({round(evaluate(home, path)["loss"], 5) for path in files}) == 1


def test_classes_named_by_numbers_are_matched_by_name(tmp_path):
    bench = Bench(tmp_path, RECIPE.replace('"cat", "dog", "owl"', "3, 1, 2"))
    home, (x, y) = bench.agent(), blobs(30)
    bench.add(home, x, np.array([3.0, 1.0, 2.0])[y])
    (block,) = rows(home, "blocks")

    assert list(
        Form.from_stored(block.form).read(home.paths.records / block.file, range(30))[1]
    ) == list(y)
    with pytest.raises(BadInput, match="unknown label '0'"):
        bench.add(home, x, y)


def test_pictures_take_their_class_order_from_the_recipe(tmp_path):
    home = Bench(tmp_path, PICTURES).agent()
    grey, colour = write_pictures(tmp_path / "grey"), write_pictures(tmp_path / "colour", "RGB")
    dataset = read_dataset(recipes.learner_of(home).recipe, grey, None, None)
    assert {
        (path.parent.name, int(y)) for path, y in zip(dataset.sources, dataset.targets, strict=True)
    } == {("cat", 2), ("owl", 0)}
    assert [add_file(home, folder)["added"] for folder in (colour, grey)] == [10, 0]
    assert evaluate(home, grey)["loss"] == pytest.approx(evaluate(home, colour)["loss"], abs=1e-5)
    pixels = np.array([Image.open(path) for path in dataset.sources])[:, None]
    np.savez(tmp_path / "scaled.npz", x=pixels / 255, y=dataset.targets)
    assert add_file(home, tmp_path / "scaled.npz")["added"] == 0
    assert train(home)["records"] == 10


def test_a_picture_of_another_size_or_a_broken_one_is_named(tmp_path):
    home, folder = Bench(tmp_path, PICTURES).agent(), write_pictures(tmp_path / "pictures")
    Image.new("L", (7, 7)).save(folder / "owl" / "odd.png")
    with pytest.raises(BadInput, match=r"odd\.png has the shape \[1, 7, 7\]"):
        add_file(home, folder)
    (folder / "owl" / "odd.png").write_bytes(b"not a picture")
    with pytest.raises(BadInput, match=r"odd\.png"):
        add_file(home, folder)
    assert rows(home, "blocks") == list(home.paths.records.iterdir()) == []


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (np.ones((5, 9)), np.zeros(5), r"shape \[9\]"),
        (np.ones((5, 8)), ["cat"] * 4 + ["yak"], "unknown label 'yak', first in record 5"),
        (np.ones((5, 8)), [0, 1, 2, 3, 0], "unknown label '3'"),
        (np.ones((5, 8)), [0, 1, 2, -1, 0], "unknown label '-1'"),
        (np.ones((5, 8)), [0, 1, 0.5, 1, 0], "unknown label '0.5'"),
        (np.ones((5, 8)), np.zeros(4), "5"),
        (np.full((5, 8), np.nan), np.zeros(5), "finite"),
        (np.full((5, 8), 1e300), np.zeros(5), "finite"),
        (np.ones((0, 8)), np.zeros(0), "no records"),
    ],
)
def test_bad_records_get_their_cause_and_change_nothing(bench, x, y, cause):
    home = bench.agent()
    with pytest.raises(BadInput, match=cause):
        bench.add(home, x, np.array(y))
    assert rows(home, "blocks") == list(home.paths.records.iterdir()) == []


def test_without_classes_labels_must_fit_the_outputs(tmp_path):
    bench = Bench(tmp_path, recipe_of("nn.Linear(8, 3)"))
    home, (x, y) = bench.agent(), blobs(30)
    for labels, cause in [
        (y + 1, "unknown label 3"),
        (NAMES[y], "no CLASSES"),
        (y / 3, "define loss"),
    ]:
        with pytest.raises(BadInput, match=cause):
            bench.add(home, x, labels)


@pytest.mark.parametrize("whole", [False, True])
def test_regression_with_a_loss_of_its_own(tmp_path, whole):
    loss = "def loss(out, y): return nn.functional.mse_loss(out[:, 0], y, reduction='none')"
    bench = Bench(tmp_path, recipe_of("nn.Linear(8, 1)", loss))
    home, (x, _) = bench.agent(), blobs(2000)
    np.savez(tmp_path / "r.npz", x=x, y=np.rint(2 * x[:, 0]).astype(int) if whole else 2 * x[:, 0])
    add_file(home, tmp_path / "r.npz")
    before = evaluate(home, tmp_path / "r.npz")["loss"]
    for _ in range(5):
        bench.round(home)
    assert evaluate(home, tmp_path / "r.npz")["loss"] < before / 4


@pytest.mark.parametrize("features", [1, 3])
def test_a_model_of_a_few_parameters_settles_at_its_optimum(tmp_path, features):
    loss = "def loss(out, y): return (out[:, 0] - y) ** 2"
    bench = Bench(tmp_path, recipe_of(f"nn.Linear({features}, 1)", loss))
    home, x = bench.agent(), np.random.default_rng(0).normal(size=(2000, features)).astype("f4")
    bench.add(home, x, 2 * x[:, 0])
    errors = []
    for _ in range(8):
        bench.round(home)
        errors.append(np.linalg.norm(weights(home) - 2 * np.eye(features + 1)[0]) ** 2)
    assert np.median(errors[3:]) < 0.1


def test_tokens_reach_an_embedding_as_whole_numbers(tmp_path):
    bench = Bench(
        tmp_path, recipe_of("nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(24, 3))")
    )
    home = bench.agent()
    bench.add(
        home, np.random.default_rng(0).integers(50, size=(90, 6), dtype="u2"), np.arange(90) % 3
    )
    assert train(home)["records"] == 90


def test_a_recipe_reads_its_own_format_with_records_of_any_length(tmp_path):
    read = (
        "def read(path): return [(list(map(ord, w)), len(w) % 3) for w in path.read_text().split()]"
    )
    prepare = "def prepare(record): return nn.functional.pad(record / 100, (0, 8))[:8]"
    metric = "def metric(output, target): return torch.full((len(target),), 0.25)"
    home = Bench(tmp_path, recipe_of("nn.Linear(8, 3)", read, prepare, metric)).agent()
    (tmp_path / "words.dat").write_text("a few words of uneven length a")
    assert add_file(home, tmp_path / "words.dat")["added"] == 6
    assert train(home)["records"] == 6
    assert evaluate(home, tmp_path / "words.dat")["metric"] == 0.25


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def build_model(:", "SyntaxError"),
        ("import no_such_module", "line 1.*no_such_module"),
        ("raise SystemExit(0)", "SystemExit"),
        ("x = 1", "must define build_model"),
        ("def build_model(): return 3", "not a torch.nn.Module"),
        (recipe_of("1 / 0"), "line 3.*ZeroDivisionError"),
        (recipe_of("nn.ReLU()"), "0 trainable"),
        (recipe_of("nn.LazyLinear(3)"), "sizes"),
        (recipe_of("nn.Linear(2, 2)", "CLASSES = {'a', 'b'}"), "list of names"),
    ],
)
def test_a_broken_recipe_is_named_and_makes_no_hub(tmp_path, source, cause):
    with pytest.raises(BadInput, match=cause):
        Bench(tmp_path, source)
    assert not (tmp_path / "hub").exists()


def test_a_label_matches_its_class_however_its_accents_are_encoded(tmp_path):
    bench = Bench(tmp_path, RECIPE.replace("owl", "\u00f6wl") + "LABEL = 'Kind'")
    x, y = blobs(30)
    path = write_csv(tmp_path / "t.csv", x, np.array(["cat", "dog", "o\u0308wl"])[y])
    path.write_text(path.read_text().replace("Label", "kind"))
    assert add_file(bench.agent(), path)["added"] == 30


def test_inputs_too_large_to_learn_from_are_pointed_out(bench):
    home, (x, y) = bench.agent(), blobs(50)
    assert bench.add(home, x, y)["advice"] is None
    assert "about 1,80" in bench.add(home, x + np.eye(8)[3] * 1803, y)["advice"]


@pytest.mark.parametrize(
    ("error", "is_pointed_out"),
    [
        ("(out[:, 0] - y) ** 2", True),
        ("(out[:, 0] - y).abs()", True),
        ("(out[:, 0] - y / 1000) ** 2", False),
        ("nn.functional.cross_entropy(out, y.long() % 3, reduction='none')", False),
    ],
)
def test_so_are_labels_that_the_loss_leaves_too_large(tmp_path, error, is_pointed_out):
    bench = Bench(tmp_path, recipe_of("nn.Linear(8, 3)", f"def loss(out, y): return {error}"))
    x, y = blobs(50)
    advice = bench.add(bench.agent(), x, y + 4500)["advice"] or ""
    assert ("labels are about 4,50" in advice) == is_pointed_out


@pytest.mark.parametrize("body", ["record.log()", "record.log() if record.sum() > 0 else record"])
def test_a_record_that_prepare_spoils_is_named(tmp_path, body):
    bench = Bench(tmp_path, recipe_of("nn.Linear(8, 3)", f"def prepare(record): return {body}"))
    home, (x, y) = bench.agent(), blobs(300)
    x = abs(x) + 1
    x[250, 3] = 0
    with pytest.raises(BadInput, match="record 251 is not finite after"):
        bench.add(home, x, y)
    assert bench.add(home, x[:250], y[:250])["added"] == 250


def test_scores_of_many_records_keep_their_order(tmp_path):
    bench, (x, y) = Bench(tmp_path), blobs(20_000)
    np.savez(tmp_path / "many.npz", x=x, y=y)
    learner = recipes.learner_of(bench.hub)
    dataset = read_dataset(learner.recipe, tmp_path / "many.npz", None, None)
    values = np.r_[np.eye(3, 8).ravel(), 0, 0, 0].astype("f4")
    scores = learner.score_dataset(values, dataset).scores
    assert scores.tolist() == (x[:, :3].argmax(axis=1) == y).tolist()
