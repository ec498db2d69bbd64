"""Accuracy against bytes on the fleet task, beside Flower's float32 and other codecs."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from fleet_task import CONFIGS, Campaign, read_settings, run_all
from matplotlib.figure import Figure
from peers import PEERS, UNROUNDED

OURS, FLOAT32 = "edge-agent", "Flower, float32"
MODELS = {
    "CNN": CONFIGS / "recipes" / "fashion_tuned.py",
    "MLP": Path(__file__).with_name("fashion_mlp.py"),
}
# What suits float32 best, beyond configs/fashion.toml.
TUNED = {"CNN": [], "MLP": ["training.learning_rate=5"]}


def campaign(model: str, codec: str, seed: int) -> Campaign:
    settings = read_settings(CONFIGS / "fashion.toml", TUNED[model])
    if codec != OURS:
        settings["codec"] = UNROUNDED
    name = f"{model}: {codec}"
    return Campaign(name, seed, settings, MODELS[model], meddle=PEERS.get(codec))


def summarise(results: list[dict]) -> dict[str, dict[str, dict]]:
    """Means over the seeds, by model and codec. Gaps to float32 pair seed with seed."""
    groups = defaultdict(dict)
    for found in results:
        groups[found["name"]][found["seed"]] = found
    summary = defaultdict(dict)
    for model, codec in ((model, codec) for model in MODELS for codec in (OURS, *PEERS)):
        if not (runs := groups[f"{model}: {codec}"]):
            continue
        exact, parameters = groups[f"{model}: {FLOAT32}"], next(iter(runs.values()))["parameters"]
        gaps = [run["accuracy"] - exact[s]["accuracy"] for s, run in runs.items() if s in exact]
        up, down = (fmean(run[key] for run in runs.values()) for key in ("bits_up", "bits_down"))
        if codec != OURS:
            up, down = PEERS[codec].bits(parameters), PEERS[FLOAT32].bits(parameters)
        summary[model][codec] = {
            "accuracies": [run["accuracy"] for run in runs.values()],
            "gap": fmean(gaps or [float("nan")]),
            "up": up,
            "down": down,
            "fewer": 2 * PEERS[FLOAT32].bits(parameters) / (up + down),
        }
    return summary


def print_table(summary: dict[str, dict[str, dict]]) -> None:
    print(
        "| Model | Codec | Accuracy | Campaigns | Against float32 | Bits up + down | Fewer bytes |"
    )
    print("|---" * 7 + "|")
    for model, codecs in summary.items():
        for codec, row in codecs.items():
            each = ", ".join(f"{100 * accuracy:.1f}" for accuracy in row["accuracies"])
            print(
                f"| {model} | {codec} | {fmean(row['accuracies']):.1%} | {each} | "
                f"{100 * row['gap']:+.1f} | {row['up']:.2f} + {row['down']:.2f} | "
                f"{row['fewer']:.1f}× |"
            )


def draw(summary: dict[str, dict[str, dict]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(summary), squeeze=False, sharey=True).flat
    for axes, (model, codecs) in zip(panels, summary.items(), strict=True):
        for (codec, row), marker in zip(codecs.items(), "osD^vP", strict=False):
            total, scores = row["up"] + row["down"], [100 * each for each in row["accuracies"]]
            mean = fmean(scores)
            spread = [[mean - min(scores)], [max(scores) - mean]]
            (point, *_) = axes.errorbar(total, mean, spread, marker=marker, ls="", label=codec)
            colour = point.get_color()
            axes.plot([row["up"], total], [mean] * 2, ":", color=colour, lw=1)
            axes.plot(row["up"], mean, marker, color=colour, markerfacecolor="white")
        axes.set(title=model, xscale="log", xlim=(0.2, 100))
        axes.set_xticks([0.25, 1, 4, 16, 64], ["0.25", "1", "4", "16", "64"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("Bits a parameter a round: up only (hollow), up and down (filled)", size=10)
    figure.supylabel("Test accuracy, %", size=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--codecs", nargs="+", default=[OURS, *PEERS], choices=[OURS, *PEERS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, help="keep campaigns here, and skip those it has")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    kept = options.results.read_text() if options.results and options.results.exists() else ""
    results = list(map(json.loads, kept.splitlines()))
    done = {(found["name"], found["seed"]) for found in results}
    wanted = (
        campaign(model, codec, seed)
        for seed in options.seeds
        for model in options.models
        for codec in options.codecs
    )
    for found in run_all([each for each in wanted if (each.name, each.seed) not in done]):
        print(f"{found['name']}, seed {found['seed']}: {found['accuracy']:.1%}", flush=True)
        results.append(found)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(found), file=file)
    print_table(summary := summarise(results))
    if options.plot:
        draw(summary, options.plot)


if __name__ == "__main__":
    main()
