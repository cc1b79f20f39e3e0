"""Keeps a loader's worker processes alive through a SIGTERM to the whole job, so that its last step can be taken."""

import os
import signal
import threading
from collections.abc import Callable

from torch.utils.data import DataLoader


def outlast_sigterm(loader: object) -> None:
    if not isinstance(loader, DataLoader) or not loader.num_workers or not hasattr(signal, "sigwaitinfo"):
        return
    if not isinstance(loader.worker_init_fn, OutlastingStart):
        loader.worker_init_fn = OutlastingStart(loader.worker_init_fn)


class OutlastingStart:
    """A ``worker_init_fn`` that ignores SIGUSR1, and SIGTERM unless the parent sent it. It then calls ``own``."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self.own = own

    def __call__(self, worker_id: int) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_heed_only_parent, daemon=True).start()
        if self.own is not None:
            self.own(worker_id)


def _heed_only_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        continue
    os._exit(0)
