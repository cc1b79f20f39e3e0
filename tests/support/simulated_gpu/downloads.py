"""Non-blocking copies to pinned memory, which holds garbage until the host has waited for the GPU."""

import threading
import time
from collections import deque

import torch

_GARBAGE = 123
_pending = deque()
_lock = threading.Lock()


def hold_back(destination):
    """Take away what has just been copied to ``destination``, until ``deliver``."""
    with _lock, torch.inference_mode():
        _pending.append((time.perf_counter(), destination, destination.clone()))
        destination.fill_(_GARBAGE)


def deliver(started_by=float("inf")):
    """Complete the copies that had been started by a time of ``perf_counter``."""
    if _pending:
        with _lock, torch.inference_mode():
            while _pending and _pending[0][0] <= started_by:
                _, destination, values = _pending.popleft()
                destination.copy_(values)


def deliver_into(tensor):
    """Complete the copies into ``tensor``'s memory, for a later copy that the stream orders after them."""
    address = tensor.untyped_storage().data_ptr()
    for started_at, destination, _ in list(_pending):
        if destination.untyped_storage().data_ptr() == address:
            deliver(started_at)
