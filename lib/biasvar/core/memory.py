"""Allocate large tensors, and refuse those that cannot fit."""

import math
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# From this size on, a long-lived tensor is not allocated by torch.
MIN_BUFFER_BYTES = 2**17
# Smaller allocations are not checked against the available memory.
MIN_CHECKED_BYTES = 2**28


def allocate_tensor(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialized contiguous tensor on the device of `like`.

    Unlike torch, NumPy requests huge pages from Linux, which reduces page faults. Its unaligned requests also
    reuse the heap chunks that temporaries of the same size have freed.
    """
    dtype = dtype or like.dtype
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < MIN_BUFFER_BYTES or not like.is_cpu or like.requires_grad:
        return like.new_empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(byte_count, np.uint8)).view(dtype).view(shape)


def copy_tensor(values: Tensor) -> Tensor:
    """Return a copy from `allocate_tensor`, with the same memory layout."""
    return _copy_into(allocate_tensor([values.numel()], values), values) if values.is_cpu else values.clone()


def copy_off_heap(values: Tensor) -> Tensor:
    """Return a copy with the same memory layout, for a tensor that outlives many temporaries.

    On the heap such tensors would fragment it, which can double the memory of a long computation.
    """
    if values.nbytes < MIN_BUFFER_BYTES or not values.is_cpu or values.requires_grad:
        return values.clone()
    return _copy_into(torch.frombuffer(mmap.mmap(-1, values.nbytes), dtype=values.dtype), values)


def _copy_into(buffer: Tensor, values: Tensor) -> Tensor:
    return buffer.as_strided(values.shape, torch.empty_like(values, device="meta").stride()).copy_(values)


def concatenate_padded(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenate along `axis`, padding the other axes with NaN. Each part is popped once it is copied."""
    if len({part.ndim for part in parts}) > 1 or parts[0].ndim <= axis:
        shapes = sorted({tuple(part.shape[axis:]) for part in parts})
        raise ValueError(f"batches must have a batch axis and equal numbers of axes; got shapes {shapes}")
    if len(parts) == 1:
        return parts.pop()
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined, start = allocate_tensor(shape, parts[0]), 0
    while parts:
        part = parts.pop(0)
        rows = joined.narrow(axis, start, part.shape[axis])
        if rows.shape != part.shape:
            rows.fill_(math.nan)
        rows[tuple(map(slice, part.shape))] = part
        start += part.shape[axis]
    return joined


def check_memory(byte_count: int, device: torch.device, advice: str) -> None:
    if byte_count >= MIN_CHECKED_BYTES and byte_count > (available := get_available_memory(device)):
        raise MemoryError(
            f"the result needs {byte_count / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB is available on "
            f"{device}; {advice}"
        )


def get_available_memory(device: torch.device) -> float:
    """Return an upper bound in bytes, which is infinite if the operating system reports none."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
