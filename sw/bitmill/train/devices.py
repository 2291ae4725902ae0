"""Where training runs: the device, its number format, and the processes under ``torchrun``."""

import ctypes
import importlib
import logging
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from bitmill.errors import BitmillError

T = TypeVar("T")

# glibc's numbers for two settings of malloc, and the most to which it raises the second by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK = -1, -3, 32 << 20

_log = logging.getLogger("bitmill")


@dataclass(frozen=True)
class Worker:
    """This process, one of `count`. The first one writes the files."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def dtype(self, precision: str) -> torch.dtype:
        """Return a recipe's precision as a type: ``auto`` is bfloat16 where that is faster."""
        if precision != "auto":
            return getattr(torch, precision)
        if self.device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = self.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        return torch.bfloat16 if native else torch.float32

    def parallel(self, network: nn.Module) -> nn.Module:
        """Return the network with its gradients averaged over all processes."""
        return network if self.count == 1 else nn.parallel.DistributedDataParallel(network)

    def mean(self, x: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(x)
        return x / self.count

    def share(self, value: T) -> T:
        """Return the first process's `value`."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]


@contextmanager
def start(device: str = "auto") -> Iterator[Worker]:
    """Choose the device and, under ``torchrun``, join the other processes."""
    chosen = _device(device)
    if _processes() == 1:
        yield Worker(chosen)
        return
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    owned = not distributed.is_initialized()
    if owned:
        # Imported later, as optimizers do, its default arguments would keep the group for good,
        # and the group's threads can abort an exiting Python.
        importlib.import_module("torch.distributed.nn")
        # The others wait while the first converts the network and runs the whole test set.
        backend = distributed.get_default_backend_for_device(chosen)
        distributed.init_process_group(backend, timeout=timedelta(hours=6))
    try:
        yield Worker(chosen, distributed.get_rank(), distributed.get_world_size())
        # Gloo's threads must let go of the last message's tensors before they are joined.
        distributed.barrier()
    finally:
        if owned:
            distributed.destroy_process_group()


@contextmanager
def within_memory() -> Iterator[None]:
    """Say what to change when torch cannot allocate. On a CPU it raises a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(
            error
        ):
            raise
        raise BitmillError(
            "training needs more memory than there is. Use a smaller --size, or lower the "
            "recipe's batch_size."
        ) from error


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Within the block, keep the memory that one step frees for the next.

    glibc would hand it back to the system, and the page faults cost a fifth of a step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        faults = []
        for gpu in [_own_gpu()] if gpus and _processes() > 1 else gpus:
            if (fault := _fault(gpu)) is None:
                return torch.device(gpu)
            faults.append(fault)
        if faults:
            _log.warning("Training on the CPU, because torch cannot use the GPU: %s.", faults[0])
        return torch.device("cpu")
    available = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in available:
        raise BitmillError(
            f"there is no device '{name}' here. Choose from: {', '.join(available)}."
        )
    name = _own_gpu() if name != "cpu" and _processes() > 1 else name
    if name != "cpu" and (fault := _fault(name)):
        raise BitmillError(
            f"torch cannot use '{name}': {fault}. Use --device cpu, or install a build of torch "
            "that suits the card and its driver."
        )
    return torch.device(name)


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _own_gpu() -> str:
    """Return the GPU of this process, under ``torchrun``."""
    index = int(os.environ["LOCAL_RANK"])
    if index >= torch.cuda.device_count():
        raise BitmillError("there are more processes than GPUs. Lower --nproc-per-node.")
    return f"cuda:{index}"


def _fault(gpu: str) -> str | None:
    """Return why a GPU cannot run a small network.

    Torch lists a card whatever its driver or its age.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            x = torch.ones(2, 2, 2, 2, device=gpu)
            (nn.functional.conv2d(x, x) @ x[..., :1, :1]).sum().item()
    # A build without CUDA fails an assertion, and a card that is too old a deferred call.
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None
