"""The worker process: one job, one JSON answer, and it is gone with all its memory."""

import gc
import json
import os
import select
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from edge_agent.errors import Failure
from edge_agent.faults import as_failure
from edge_agent.node import disk
from edge_agent.node.guest import KEY_BYTES, Guest
from edge_agent.node.home import Home
from edge_agent.worker.jobs import Jobs
from scheduler.units import format_size
lazy from edge_agent.training.gpu.placing import is_gpu_fault

_WATCH_SECONDS = 0.05
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def main() -> None:
    folder, job, arguments, memory, guest = json.loads(sys.argv[1])
    home = Home(Path(folder))
    if guest:  # Its key comes through a pipe, since a command line can be read and logged.
        home.guest = Guest(os.read(0, KEY_BYTES), guest["recipe"] and Path(guest["recipe"]))
        os.environ.update(_NO_GPU)  # A GPU's memory lies outside the attested machine.
    # Importing torch makes a million lasting objects, which the collector would walk many times.
    gc.set_threshold(100_000)
    # Whatever a recipe prints goes to the error stream, and cannot spoil the answer.
    answers = os.dup(1)
    os.dup2(2, 1)

    def answer(**fields: Any) -> NoReturn:
        sys.stdout.flush()
        with os.fdopen(answers, "w") as file:
            json.dump(fields, file)
        os._exit(0)  # Unloading torch politely takes half a second.

    def watch() -> None:
        """End with the parent, whose end closes our input, and before using too much memory."""
        while not select.select([0], [], [], _WATCH_SECONDS if memory else None)[0]:
            if _resident_bytes() > memory:
                limit = f"resources.memory, {format_size(memory)}"
                answer(error=f"the work needs more memory than {limit}", status=1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        disk.sweep(home)
        answer(result=getattr(Jobs(home), job)(**arguments))
    except Exception as error:
        if "torch" in sys.modules and is_gpu_fault(error):
            _start_again_on_the_cpu(error, answers)
        if (failure := as_failure(error)) is None:
            traceback.print_exc()
            failure = Failure(f"the worker failed: {type(error).__name__}: {error}")
        answer(error=str(failure), status=failure.exit_status)


def _start_again_on_the_cpu(error: Exception, answers: int) -> NoReturn:
    """As a new program, since some faults leave torch unusable. Every job survives a crash."""
    cause = str(error).strip().partition("\n")[0]
    print(f"Working on the CPU, because the GPU failed: {cause}", file=sys.stderr, flush=True)
    os.dup2(answers, 1)
    os.execve(sys.executable, sys.orig_argv, os.environ | _NO_GPU)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


if __name__ == "__main__":
    main()
