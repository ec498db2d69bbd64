"""Records a pass's kernels once as a CUDA graph, since launching them takes longer than they do."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from edge_agent.training.gpu.guards import noting_faults
from edge_agent.training.gpu.placing import raise_if_machine_fault


def recorded(work: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
    """`work` again without its Python, or None if it fails or waits for the GPU, as no graph can.

    It must keep to the same tensors, and give a flag of success. A guard's fault clears the flag.
    """

    def guarded() -> Tensor:
        with noting_faults() as flags:
            flags.append(work())
        return torch.stack(flags).all()

    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(_stream()), _refusing_to_wait():
            guarded()
    except Exception as error:
        if "synchronizing" not in str(error):
            raise_if_machine_fault(error)
        return None
    finally:
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Relaxed, because the garbage collector may free an older graph meanwhile.
    with torch.cuda.graph(graph, stream=_stream(), capture_error_mode="relaxed"):
        succeeded = guarded()

    def replay() -> Tensor:
        graph.replay()
        return succeeded

    return replay


@cache
def _stream() -> torch.cuda.Stream:
    """The default one cannot be recorded, and each other costs cuBLAS a workspace."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
