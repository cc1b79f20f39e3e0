"""Measures a worker's memory use, and the time that it loses when it is short of memory."""

import sys

import psutil
import torch

if sys.platform != "win32":
    import resource


def memory_in_use(device: torch.device) -> int:
    """Return the bytes that torch has reserved on a GPU, or else the process's resident size."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


def count_stalls(device: torch.device) -> int:
    """Return how often so far a page had to come from the disk, or the GPU's allocator had to empty its cache."""
    retries = torch.cuda.memory_stats_as_nested_dict(device)["num_alloc_retries"] if device.type == "cuda" else 0
    return int(retries) + (0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_majflt)


class Stalls:
    """Adds up the cost of a memory shortage: how much longer the steps with a stall compute than the others."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device
        self._count: int | None = None
        self._usual: float | None = None

    def note_step(self, compute_seconds: float) -> None:
        earlier, self._count = self._count, count_stalls(self._device)
        if self._usual is None or compute_seconds < self._usual / 2:
            self._usual = compute_seconds
        elif earlier == self._count or compute_seconds < self._usual:
            self._usual += 0.2 * (compute_seconds - self._usual)
        else:
            self.seconds += compute_seconds - self._usual
