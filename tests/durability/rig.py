"""Run by test_power_cuts.py, with shim.c preloaded: takes a folder and tasks, and prints JSON.

A task names a story. It may limit the `works` and the number of `points` tried in each, and name
a `flaw` to put into the product.
"""

import gc
import json
import os
import sqlite3
import stat
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import sqlalchemy as sql

from edge_agent import launch
from edge_agent.training.learner import RecipeLearner
from edge_agent.worker import runs
from edge_agent.worker.jobs import Jobs
from tests.durability import disk
from tests.durability.site import Site
from tests.durability.stories import STORIES
from tests.durability.trials import Trial
from tests.support import rows


def without_syncs_of(is_kind):
    fsync = os.fsync
    return patch("os.fsync", lambda fd: None if is_kind(os.fstat(fd).st_mode) else fsync(fd))


def with_synchronous(level):
    class Connection(sqlite3.Connection):
        def execute(self, statement, *values):
            return super().execute(statement.replace("= EXTRA", f"= {level}"), *values)

    return patch("sqlite3.connect", partial(sqlite3.connect, factory=Connection))


FLAWS = {
    None: nullcontext,
    "no fsync of files": partial(without_syncs_of, stat.S_ISREG),
    "no fsync of folders": partial(without_syncs_of, stat.S_ISDIR),
    "synchronous=OFF": partial(with_synchronous, "OFF"),
    "synchronous=FULL": partial(with_synchronous, "FULL"),
}


def in_this_process(site):
    """A worker's job runs here, where torch is loaded already, and tells the site as it spends."""
    descend, worked_on = RecipeLearner.descend, []

    def in_worker(home, job, **arguments):
        worked_on[:] = [home]
        return getattr(Jobs(home), job)(**json.loads(json.dumps(arguments, default=str)))

    def spending(learner, run, *rest):
        assert rows(worked_on[0], "charges", run_id=run.id), "it trains before it has paid"
        site.tell(worked_on[0])
        return descend(learner, run, *rest)

    launch.in_worker, RecipeLearner.descend = in_worker, spending
    runs._LOOK_AROUND_SECONDS = runs._CHECKPOINT_SECONDS = 0  # a checkpoint after every step


def without_repeated_start_up():
    """Thousands of homes are opened here. Neither saving changes what reaches a file."""
    first, options = sql.create_engine("sqlite://"), {"compiled_cache": {}}
    first.connect().close()

    def create_engine(_, creator, poolclass):
        pool = poolclass(creator, dialect=first.dialect)
        return sql.Engine(pool, first.dialect, first.url, execution_options=options)

    sql.create_engine = create_engine
    traceback.format_stack = list  # Torch keeps one for each seed that it may give to a GPU.


def tell_story(site, trees, story, works=None, points=None, flaw=None):
    """`trees` keeps the disk after each work, for later tasks in the same story."""
    tree, limit = {}, [] if points is None else [points]
    for number, work in enumerate(STORIES[story](site)):
        if work.done and (works is None or any(each in work.name for each in works)):
            began = time.process_time()
            with FLAWS[flaw]():
                trial = Trial(site, work, tree)
                trial.cut_power(*limit)
                trial.fail_calls(*limit)
            trees.setdefault((story, number), trial.after)
            totals = dict(trial.totals) | {"seconds": time.process_time() - began}
            yield {"work": work.name, "flaw": flaw, "totals": totals, "faults": trial.faults}
        elif (story, number) not in trees:
            site.restore(tree)
            work.do(site)
            trees[story, number] = disk.read_tree(site.folder)
        tree = trees[story, number]
        gc.freeze()


def main(folder, tasks):
    site, trees = Site(Path(folder).resolve()), {}
    in_this_process(site)
    without_repeated_start_up()
    gc.freeze()
    for task in json.loads(tasks):
        for report in tell_story(site, trees, **task):
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
