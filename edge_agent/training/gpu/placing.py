"""Where a model runs, in what arithmetic, and whose fault a failure there is."""

import re
from functools import cache

import torch
from torch import nn

from edge_agent.training.gpu.guards import guard_kernels

# Few of the GPU's errors have a type of their own.
_ABOUT_THE_GPU = re.compile("cuda|cudnn|cublas|cufft|same device", re.IGNORECASE)
_ABOUT_A_TYPE = re.compile("not implemented for '|scalar type|input type", re.IGNORECASE)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def place(model: nn.Module) -> None:
    """Move a model to the best device. This also sets the whole process's arithmetic."""
    _use_full_precision()
    if (device := best_device()).type == "cuda":
        _guards()
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                _keep_from_cudnn(module)
    model.to(device)


def is_gpu_fault(error: BaseException) -> bool:
    """Whether the CPU may do better: too little memory, say, or a tensor left on the CPU."""
    from_torch = isinstance(error, RuntimeError | TypeError)
    return from_torch and bool(_ABOUT_THE_GPU.search(str(error))) and torch.cuda.is_available()


def is_about_a_type(error: BaseException) -> bool:
    """A GPU names itself when given whole numbers for floats, though a CPU may refuse them too."""
    return bool(_ABOUT_A_TYPE.search(str(error)))


def raise_if_machine_fault(error: BaseException) -> None:
    """Such an error must not be blamed on a record or a recipe, nor decide a gradient's path."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_gpu_fault(error):
        raise error


def _use_full_precision() -> None:
    """Under TF32, which cuDNN uses unasked, a norm can come out smaller than its gradient's."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


@cache
def _guards() -> torch.library.Library:
    return guard_kernels("CUDA")


def _keep_from_cudnn(layer: nn.RNNBase) -> None:
    """Its kernels have no backward pass in eval mode, hide their dropout's state, and refuse a
    first state that is not contiguous."""
    was_enabled = torch.backends.cudnn.enabled

    def before(*_: object) -> None:
        torch.backends.cudnn.enabled = False

    def after(*_: object) -> None:
        torch.backends.cudnn.enabled = was_enabled

    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(after, always_call=True)
