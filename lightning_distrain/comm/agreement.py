"""Finds the first difference between descriptions that all workers should have alike."""

import itertools
import zlib

from lightning_distrain.comm.communicator import Communicator


def first_difference(comm: Communicator, label: str, lines: list[str]) -> str | None:
    """Say how the first worker whose ``lines`` are not worker 0's differs from it. Every worker must call it."""
    digests = comm.all_gather_object(label, zlib.crc32("\n".join(lines).encode()))
    rank = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if rank is None:
        return None
    texts = comm.all_gather_object(label, lines if comm.rank in (0, rank) else [])
    pairs = itertools.zip_longest(texts[0], texts[rank], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return f"worker 0 has {first} where worker {rank} has {other}"
