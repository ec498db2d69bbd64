"""Starting a worker process, and reading its answer. This side never loads torch."""

import json
import os
import subprocess
import sys
from typing import Any

from edge_agent.errors import BadInput, Failure, Refused
from edge_agent.node.home import Home
from edge_agent.settings import Resources

_NICENESS = 5
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Worker:
    def __init__(self, home: Home, job: str, **arguments: Any) -> None:
        resources = Resources()
        if home.exists:
            with home.read() as tx:
                resources = home.settings(tx).resources
        threads = resources.threads or max(1, len(os.sched_getaffinity(0)) // 2)
        guest = home.guest and {"recipe": home.guest.recipe}
        terms = [home.paths.folder, job, arguments, resources.memory, guest]
        request = json.dumps(terms, default=str)
        self._process = subprocess.Popen(
            # -P keeps the current folder off the path, where any store.py would shadow ours.
            [sys.executable, "-P", "-m", "edge_agent.worker", request],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads)),
            process_group=0,
        )
        if home.guest:
            assert self._process.stdin
            os.write(self._process.stdin.fileno(), home.guest.seed)
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)

    def fileno(self) -> int:
        """Readable once the worker has answered or died."""
        assert self._process.stdout
        return self._process.stdout.fileno()

    def result(self) -> Any:
        assert self._process.stdout
        try:
            answer = json.loads(self._process.stdout.read() or "{}")
        finally:
            self.stop()
        if "result" in answer:
            return answer["result"]
        if "error" not in answer:
            raise Failure(f"the worker process died (status {self._process.returncode})")
        kinds = {kind.exit_status: kind for kind in (Failure, BadInput, Refused)}
        raise kinds[answer["status"]](answer["error"])

    def stop(self) -> None:
        """Safe at any moment, since every job commits whole or not at all."""
        with self._process:
            self._process.kill()


def in_worker(home: Home, job: str, **arguments: Any) -> Any:
    return Worker(home, job, **arguments).result()
