"""A joiner's wait for its admission."""

import math
import time
from collections.abc import Callable

from lightning_distrain.log import log
from lightning_distrain.membership import process
from lightning_distrain.membership.elastic.admission import Wish, should_start_again
from lightning_distrain.membership.elastic.quorum_manager import QuorumManager
from lightning_distrain.membership.placement import Placement

_QUIET_SECONDS = 30
_STANDBY = (
    "This worker has not been admitted yet. If the job has all the hosts of NNODES, or its data cannot be dealt to "
    "more workers, it waits to replace a lost one."
)


def wait_for_admission(quorum: QuorumManager, placement: Placement, prepare: Callable[[], Wish | None]) -> None:
    """Ask to join until the job admits this worker. ``prepare`` is called again and again, and may pause."""
    quiet_until = time.monotonic() + _QUIET_SECONDS
    while quorum.generation is None:
        quorum.request_to_join(wish := prepare())
        if should_start_again(quorum.me, quorum.view, placement):
            process.exit_now(process.OTHER_SLOT_STATUS)
        if time.monotonic() > quiet_until and placement.further_slot and wish is None:
            quiet_until = math.inf
            log.warning(_STANDBY)
