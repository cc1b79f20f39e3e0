"""Find the first difference between descriptions that should be the same on all workers."""

import itertools
import zlib

from lightning_distrain.comm.communicator import Communicator


def first_difference(comm: Communicator, label: str, lines: list[str]) -> str | None:
    """Describe the first difference from worker 0's ``lines``, or return None. Every worker must call it."""
    digests = comm.all_gather_object(label, zlib.crc32("\n".join(lines).encode()))
    rank = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if rank is None:
        return None
    texts = comm.all_gather_object(label, lines if comm.rank in (0, rank) else [])
    pairs = itertools.zip_longest(texts[0], texts[rank], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return f"worker 0 has {first} where worker {rank} has {other}"
