"""The key and the version of our part of a checkpoint, and the check that all workers resume from the same one."""

from collections.abc import Mapping
from typing import Any

from lightning_distrain.comm.agreement import first_difference
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import outline
from lightning_distrain.errors import CheckpointError

KEY = "distrain"
FORMAT_VERSION = 2


def check_format(state: object) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"The checkpoint's lightning_distrain state has format version {version!r}, and this release reads "
            f"versions 1 to {FORMAT_VERSION}. It is damaged, or a later release wrote it.",
            on_all_workers=True,
        )


def describe_checkpoint(checkpoint: Mapping[str, Any]) -> str:
    """Describe a checkpoint by its content, as its path may differ between hosts."""
    step = f" of step {checkpoint['global_step']}" if "global_step" in checkpoint else ""
    return f"a checkpoint{step} with the checksum {outline(checkpoint):08x}"


def check_same_checkpoint(comm: Communicator, description: str) -> None:
    if difference := first_difference(comm, "the comparison of the checkpoints that were resumed", [description]):
        raise CheckpointError(
            f"The workers resume from different checkpoints: {difference}. Give every host the same file.",
            on_all_workers=True,
        )
