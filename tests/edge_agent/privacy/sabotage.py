"""Ways to break the privacy mechanism, for the audit to catch. Each is a context manager."""

from unittest import mock

from edge_agent.privacy.randomness import KEY_BYTES, Randomness
from edge_agent.training.clipping import Clipper
from store import schema
from store.transaction import Transaction


def noise_times(factor):
    return _changed(Randomness, "normal", lambda count, deviation: (count, factor * deviation))


def no_clipping():
    return _changed(Clipper, "add_clipped_sum", lambda *given: (*given[:-1], 1e9))


def no_sampling():
    return _changed(Randomness, "poisson_sample", lambda count, rate: (count, 1))


def one_key_for_every_run():
    return _changed(Randomness, "__init__", lambda key: (bytes(KEY_BYTES),))


def steps_forgotten():
    """A resumed run keeps what it has learned, and then takes all its steps again."""
    update = Transaction.update

    def forgetful(tx, table, where, **values):
        if table is schema.runs:
            values["steps_done"] = 0
        return update(tx, table, where, **values)

    return mock.patch.object(Transaction, "update", forgetful)


def _changed(owner, name, change):
    """The method as it is, but given other arguments."""
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda self, *given: method(self, *change(*given)))
