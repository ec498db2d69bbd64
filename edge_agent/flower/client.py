"""The ClientApp. A Flower app names it as `edge_agent.flower.client:app`."""

import os
from contextlib import closing
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from edge_agent.errors import BadInput
from edge_agent.flower import silo
from edge_agent.flower.arrays import Arrays
from edge_agent.node.home import Home
from edge_agent.worker.jobs import late_learner

# Flower's strategies divide by the sum of the weights, so zero from every silo would end the run.
NO_WEIGHT = 1e-9

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    key, model = _model_in(message)
    with _home(context) as home:
        changed, records = silo.contribute(home, late_learner(home), model)
    arrays = ArrayRecord({name: Array(values) for name, values in changed.items()})
    return Message(RecordDict({key: arrays, "metrics": _weight(records)}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """A round's result arrives this way. No score goes back, since none has passed through DP."""
    with _home(context) as home:
        silo.take_result(home, late_learner(home), _model_in(message)[1])
    return Message(RecordDict({"metrics": _weight(0)}), reply_to=message)


def _home(context: Context) -> closing[Home]:
    """Named by whoever runs the SuperNode, and never by the run."""
    folder = context.node_config.get("home") or os.environ.get("EDGE_AGENT_HOME")
    if not folder:
        raise BadInput("start this SuperNode with `edge-agent hub flower`, which names the hub")
    return closing(Home(Path(str(folder)).expanduser().absolute()))


def _model_in(message: Message) -> tuple[str, Arrays]:
    if len(message.content.array_records) != 1:
        raise BadInput("a message to a hub must hold one ArrayRecord, the model")
    ((key, record),) = message.content.array_records.items()
    return key, {name: array.numpy() for name, array in record.items()}


def _weight(records: int) -> MetricRecord:
    return MetricRecord({"num-examples": records or NO_WEIGHT})
