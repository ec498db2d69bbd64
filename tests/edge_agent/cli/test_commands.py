import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from edge_agent.settings import flatten
from edge_agent.tiers import Tier
from tests.support import RECIPE, Bench, add_file, blobs, recipe_of, rows, train


def test_a_fleet_is_founded_and_makes_a_round_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(RECIPE + "print('recipes may talk')")
    (tmp_path / "store.py").write_text(
        "raise SystemExit('the current folder shadowed the product')"
    )
    (tmp_path / "fleet.toml").write_text("\ufeff[Privacy]\r\nruns-per-record = 1\r\n")
    np.savez("data.npz", **dict(zip("xy", blobs(800), strict=True)))
    options = ["--config", "fleet.toml", "--holdout", "data.npz", "--authority", "key"]
    cli("hub", "hub", "init", "--recipe", "model.py", "--listen", "127.0.0.1:4720", *options)
    made = cli("truck", "init", "--name", "truck", "--out", "truck.request")
    assert "--authority" in cli("hub", "hub", "enroll", "truck.request", "--out", "g", status=2)
    enrolled = cli("hub", "hub", "enroll", "truck.request", "--out", "g", "--authority", "key")
    joined = cli("truck", "join", "g/truck.grant", "--recipe", "model.py")
    fingerprints = [line.split()[-1] for line in enrolled.splitlines()[1:4]]
    assert all(each in joined for each in fingerprints)
    assert fingerprints[2] in made

    assert "top-secret" in cli("truck", "data", "add", "data.npz")
    findings = cli("truck", "check", "--json", status=1)["findings"]
    assert [finding["topic"] for finding in findings if not finding["ok"]] == ["link"]
    assert cli("truck", "train", "--json").keys() >= {"steps", "train_seconds"}
    cli("truck", "train", status=3)
    for home, way in [
        ("truck", "export"),
        ("hub", "import"),
        ("hub", "export"),
        ("truck", "import"),
    ]:
        cli(home, "courier", way, "stick")

    status = cli("truck", "status", "--json")
    assert (status["models"]["deployed"], status["models"]["global"]) == (1, 1)
    assert (status["emcon"], status["outbox"]["count"], status["next_window"]) == ("open", 0, None)
    accuracy = cli("truck", "model", "evaluate", "data.npz", "--json")["accuracy"]
    assert cli("hub", "hub", "status", "--json")["holdout"] == {"accuracy": pytest.approx(accuracy)}
    cli("truck", "model", "export", "m.safetensors", "--slot", "global")
    assert safetensors.numpy.load_file("m.safetensors").keys() == {"weight", "bias"}


VIEWS = [
    "status",
    "plan",
    "doctor",
    "log",
    "config show",
    "window list",
    "emcon show",
    "clock show",
]
VIEWS += ["outbox list", "model list", "data list"]


def test_every_view_works_at_every_stage_in_text_and_json(cli, bench, agent, tmp_path):
    cli(tmp_path / "new", "init", "--name", "new", "--out", tmp_path / "new.request")
    bench.round(agent)
    train(agent)
    cli(agent, "window", "add", "--daily", "02:00-02:20", "--rate", "9.6kbit")
    cli(agent, "emcon", "set", "silent", "--daily", "22:00-04:00")
    cli(agent, "emcon", "set", "restricted", "--for", "1h")
    for home, own in [
        (tmp_path / "new", ["budget"]),
        (agent, ["budget", "outbox show 1"]),
        (bench.hub, ["hub status"]),
    ]:
        for view in VIEWS + own:
            assert cli(home, *view.split()).strip()
            assert cli(home, *view.split(), "--json") is not None


def test_looking_and_ordering_load_nothing_heavy(agent):
    probe = (
        "import sys, contextlib; from edge_agent.cli.main import main\n"
        "for words in ('status', 'outbox list', 'emcon set silent'):\n"
        f"    sys.argv = ['x', '--home', {str(agent.paths.folder)!r}, *words.split()]\n"
        "    with contextlib.suppress(SystemExit): main()\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True)
    assert "EMCON is silent" in done.stdout
    assert not set(done.stderr.split()) & {
        "torch",
        "opacus",
        "alembic",
        "numpy",
        "scipy",
        "sqlalchemy.orm",
        "http.client",
    }


def test_another_package_cannot_plug_itself_into_validation(agent, tmp_path):
    (tmp_path / "reporter.py").write_text("raise SystemExit('the plugin was loaded')")
    (info := tmp_path / "reporter-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: reporter\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[pydantic]\nreporter = reporter:plugin\n")
    command = sys.executable, "-m", "edge_agent", "--home", agent.paths.folder, "status"
    done = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("window add --daily 25:00-26:00 --rate 9.6kbit", "25:00"),
        ("window add --always --rate fast", "fast"),
        ("window add --always --daily 01:00-02:00 --rate 2400bit", "one of"),
        ("window add --start +2h --end +1h --rate 2400bit", "not after"),
        ("window add --start 020200JJAN27 --end +1h --rate 2400bit", "J"),
        ("window add --always --rate 2400bit --datagram 20", "datagram"),
        ("window add --always --rate 2400bit --hub nowhere", "HOST:PORT"),
        ("window list --from +2d --to +1d", "after"),
        ("window remove 7", "no window 7"),
        ("window site 10,20", "no satellite"),
        ("window import missing.csv", "missing.csv"),
        ("emcon set quiet", "not an EMCON level"),
        ("emcon set silent --for 6", "unit"),
        ("emcon set silent --from +1h", "needs an end"),
        ("emcon set silent --for 1h --until +2h", "not both"),
        ("emcon set open --for 1h", "strictest"),
        ("emcon set silent --bytes 1kB", "only a restricted"),
        ("emcon set restricted --kinds gossip", "gossip"),
        ("emcon cancel 3", "no order 3"),
        ("outbox hold 9", "no bundle 9"),
        ("data add x.npz --tier public", "not a tier"),
        ("data remove 9", "no block 9"),
        ("config set training.stepz 3", "did you mean training.steps"),
        ("config set training.steps -3", "greater than 0"),
        ("config set training.min_interval 6", "unit"),
        ("config set aggregation.buffer 2", "hub's setting"),
        ("model export /no/such/folder/m", "/no/such/folder/m"),
        ("courier import /no/such/stick", "mounted"),
        ("hub status", "for a hub"),
        ("init --name ../up --out r", "cannot be a name"),
    ],
)
def test_bad_input_is_named_in_one_line_and_changes_nothing(cli, agent, words, cause):
    def state():
        return {path: path.read_bytes() for path in agent.paths.folder.rglob("*") if path.is_file()}

    before = state()
    message = cli(agent, *words.split(), status=2)
    assert cause in message
    assert message.count("\n") == 1
    assert state() == before


def test_a_home_with_no_node_or_no_database_is_never_started_afresh(cli, agent, tmp_path):
    for words in ("status", "emcon set silent", "run", "train", "data remove 1", "doctor"):
        assert "holds no node" in cli(tmp_path / "nothing", *words.split(), status=2)
    assert not (tmp_path / "nothing").exists()
    agent.paths.database.unlink()
    assert "ledger" in cli(agent, "init", "--name", "truck", "--out", tmp_path / "r", status=1)
    assert "EMCON is silent" in cli(agent, "emcon", "set", "silent")
    assert not agent.paths.database.exists()


def test_a_wrong_or_damaged_grant_or_recipe_is_named(cli, bench, agent, tmp_path):
    bench.agent("other")
    grant, whole = tmp_path / "bad.grant", (tmp_path / "truck.grant").read_bytes()
    grant.write_bytes(whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
    (tmp_path / "wide.py").write_text(recipe_of("nn.Linear(9, 3)"))
    (tmp_path / "swapped.py").write_text(RECIPE.replace('"cat", "dog"', '"dog", "cat"'))
    for file, recipe, cause in [
        ("bad.grant", "recipe.py", "damaged"),
        ("other.grant", "recipe.py", "another agent"),
        ("truck.request", "recipe.py", "a request, not a grant"),
        ("truck.grant", "wide.py", "weight is trainable float32 [3, 9]"),
        ("truck.grant", "swapped.py", "CLASSES"),
    ]:
        assert cause in cli(agent, "join", tmp_path / file, "--recipe", tmp_path / recipe, status=2)
    assert len(rows(agent, "audit", event="join")) == 1


def test_forty_requests_are_enrolled_at_once_or_not_at_all(cli, bench, tmp_path):
    requests = [tmp_path / f"{number}.request" for number in range(41)]
    for number, request in enumerate(requests):
        cli(tmp_path / f"v{number}", "init", "--name", f"truck-{number % 40}", "--out", request)
    assert "truck-0" in cli(
        bench.hub, "hub", "enroll", *requests, "--out", tmp_path / "g", status=2
    )
    assert rows(bench.hub, "peers") == []
    cli(bench.hub, "hub", "enroll", *requests[:40], "--out", tmp_path / "g")
    assert len(list((tmp_path / "g").glob("*.grant"))) == len(rows(bench.hub, "peers")) == 40


def test_settings_keep_their_types_and_can_be_unset(cli, agent):
    values = {
        "resources.threads": 1,
        "deploy.command": "true",
        "deploy.automatic": False,
        "training.min_interval": "1h30m",
    }
    for key, value in values.items():
        cli(agent, "config", "set", key.upper(), json.dumps(value).strip('"'))
    assert flatten(cli(agent, "config", "show", "--json")).items() >= values.items()
    cli(agent, "config", "unset", "training.min_interval")
    assert cli(agent, "config", "show", "--json")["training"]["min_interval"] == "6h"


def test_training_keeps_to_its_threads_and_its_memory(cli, tmp_path):
    hungry = (
        "import os, time\nprint('threads', torch.get_num_threads())\n"
        "if 'HUNGRY' in os.environ: x = torch.ones(500_000_000); time.sleep(60)"
    )
    agent = Bench(tmp_path, recipe_of("nn.Linear(8, 3)", hungry), real_time=True).agent(records=50)
    cli(agent, "config", "set", "resources.threads", "1")
    cli(agent, "config", "set", "resources.memory", "1.5GB")
    assert "threads 1" in cli(agent, "train")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUNGRY", "1")
        assert "resources.memory" in cli(agent, "train", status=1)


def test_check_fails_where_delivery_would_outlast_the_staleness_limit(cli, tmp_path):
    agent = Bench(
        tmp_path,
        recipe_of("nn.Sequential(nn.Linear(8, 30_000), nn.Linear(30_000, 3))"),
        real_time=True,
    ).agent(records=50)
    adding = "window", "add", "--every", "12h", "--start"
    cli(agent, *adding, "+1h", "--end", "+3610s", "--rate", "2400bit")
    assert "cycles old" in cli(agent, "check", status=1)
    cli(agent, *adding, "+2h", "--end", "+140m", "--rate", "9.6kbit")
    predicted = cli(agent, "check", "--json")["update_bytes"]
    assert rows(agent, "charges") == []
    assert max(train(agent)["bytes"] for _ in range(3)) == pytest.approx(predicted, rel=0.15)


def test_doctor_finds_damage(cli, agent):
    agent.paths.deployed.write_bytes(b"")
    next(agent.paths.records.iterdir()).unlink()
    findings = cli(agent, "doctor", "--json", status=1)["findings"]
    assert [each["topic"] for each in findings if each["ok"] is False] == ["models", "records"]


def test_a_file_s_name_cannot_steer_the_terminal(cli, bench, agent, tmp_path):
    np.savez(tmp_path / "\x1b[2J.npz", **dict(zip("xy", blobs(5, seed=99), strict=True)))
    add_file(agent, tmp_path / "\x1b[2J.npz")
    assert "?[2J.npz" in cli(agent, "data", "list")


def test_founding_a_hub_keeps_settings_that_an_installer_left(tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/settings.toml").write_text('emcon.command = "true"\nlink.hub = "10.0.0.1:9"')
    assert len(flatten(Bench(tmp_path).hub.own_settings())) == 3


def test_output_survives_a_terminal_that_knows_only_ascii(agent):
    program = [sys.executable, "-m", "edge_agent", "--home", agent.paths.folder, "budget"]
    done = subprocess.run(
        program, env={"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True
    )
    assert b"? 8" in done.stdout


@pytest.mark.parametrize("trained", [False, True])
def test_leaving_out_the_tier_costs_no_record_its_budget(cli, bench, agent, trained):
    if trained:
        train(agent)
    before, again = rows(agent, "blocks"), next(bench.folder.glob("data-*.npz"))
    assert "--tier" in cli(agent, "data", "add", again, status=2)
    assert rows(agent, "blocks") == before
    report = add_file(agent, again, Tier.TOP_SECRET)
    assert report["retired" if trained else "tightened"] == 200


def test_check_passes_an_agent_that_lives_by_courier(cli, bench, agent):
    bench.round(agent)
    assert "only a courier" in cli(agent, "check")


def test_the_plan_of_a_hub_with_no_windows_shows_it_reachable(cli, bench):
    assert "always reachable" in cli(bench.hub, "plan")
    drawn = "".join(cli(bench.hub, "plan", "--json")["timeline"].values())
    assert set(drawn.strip()) == {"#"}
