"""Detects the use of memory that a collective in flight reads or writes."""

in_flight = []
"""The collectives whose results have not been delivered."""


class Violation(Exception):
    """A mistake that on a GPU would hang or give wrong numbers.

    It is no ``RuntimeError``, which the code under test would take for a lost peer.
    """


def extent(tensor):
    """Return the range of addresses from a tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.const_data_ptr()
    return range(start, start + (tensor.numel() and (last + 1) * tensor.itemsize))


def check(name, reads, writes):
    """Raise if the kernel ``name`` would race with a collective."""
    if not in_flight:
        return
    reads, writes = list(map(extent, reads)), list(map(extent, writes))
    for work in list(in_flight):
        if not work.is_aborted and (_overlap(reads + writes, work.writes) or _overlap(writes, work.reads)):
            raise Violation(f"{name} uses memory of {work.signature}, for which its stream has not waited")


def _overlap(these, those):
    return any(max(one.start, other.start) < min(one.stop, other.stop) for one in these for other in those)
