"""Where tensors live."""

import ctypes

import torch
from torch import Tensor

from tabir_core.errors import InputError

_C_LIBRARY = ctypes.CDLL(None)


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f'device is "auto", "cpu" or "cuda", not {name!r}. To choose a GPU, set CUDA_VISIBLE_DEVICES.')
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: this build of PyTorch finds no CUDA device. Use --device cpu or auto.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a GPU to finish its queue, as a copy from ordinary memory would."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def reuse_free_memory() -> None:
    """At first glibc hands each freed tensor back to the system, and a small model's steps go on page faults.

    It stops doing so for blocks up to the size of the largest that it has seen freed, within 32 MB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def return_free_memory() -> None:
    """glibc keeps what is freed, even where the next large block cannot use it. Other allocators have no such call."""
    if trim := getattr(_C_LIBRARY, "malloc_trim", None):
        trim(0)
