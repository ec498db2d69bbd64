"""Flower's own FedAvg, from a model file and back into it."""

import time
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.numpy import load_file, save_file

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    path, hubs, rounds = Path(str(config["model"])), int(config["hubs"]), int(config["rounds"])

    def after_round(number: int, model: ArrayRecord) -> None:
        draft = path.with_suffix(".draft")
        save_file({name: array.numpy() for name, array in model.items()}, draft)
        draft.replace(path)
        if 0 < number < rounds:
            time.sleep(float(config["pause"]))

    first = ArrayRecord({name: Array(values) for name, values in load_file(path).items()})
    strategy = FedAvg(min_train_nodes=hubs, min_evaluate_nodes=hubs, min_available_nodes=hubs)
    strategy.start(grid, first, rounds, evaluate_fn=after_round)
