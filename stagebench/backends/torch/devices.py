"""GPU detection and device placement."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stagebench.idea.weights import iterate_unregistered_tensors

CPU = torch.device("cpu")


def has_cuda_build() -> bool:
    """Return whether torch was built with CUDA, which does not depend on the visible GPUs."""
    return torch.backends.cuda.is_built()


def has_gpu(device_name: str) -> bool:
    """Return whether the driver lists the GPU `device_name`, without initializing CUDA."""
    return int(device_name.partition(":")[2] or 0) < torch.cuda.device_count()


def get_gpu_error(device_name: str) -> str | None:
    """Return the error message from a test computation on `device_name`, or None on success.

    torch may list a GPU for which it has no kernels.
    """
    try:
        with warnings.catch_warnings(action="ignore"), use_device(device_name) as device:
            ones_matrix = torch.ones(2, 2, device=device)
            product_sum = (ones_matrix @ ones_matrix).sum().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        return str(error).splitlines()[0]
    return None if product_sum == 8 else f"a 2x2 matrix product summed to {product_sum}, expected 8"


@contextmanager
def use_device(device_name: str) -> Iterator[torch.device]:
    """Make `device_name` the current device, which torch seeds and synchronizes."""
    device = torch.device(device_name)
    if device.type != "cuda":
        yield device
        return
    torch.cuda.init()
    # By default convolutions and recurrent layers round to TF32 and matrix products do not, so
    # two arms could be compared at two precisions.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.cuda.device(device):
        yield device


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    if device != CPU:
        model.to(device)
        for _, module, attribute_name in list(iterate_unregistered_tensors(model)):
            vars(module)[attribute_name] = vars(module)[attribute_name].to(device)
    return model
