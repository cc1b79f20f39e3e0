"""A user's script for hosts that come and go: ``open_job.py REPORTS DISK``. ``EPOCHS`` says when it ends."""

import os
import socket
import sys
from pathlib import Path

import lightning as L
import torch
from real_network import MARKER
from torch.utils.data import DataLoader

from benchmarks import ledger_job
from lightning_distrain import DistrainStrategy

reports, disk = Path(sys.argv[1]), sys.argv[2]


class Module(ledger_job.Module):
    def __init__(self):
        super().__init__(reports)
        # Only the first worker has it, so it is sent to the others.
        self.register_buffer("marker", torch.tensor(list(MARKER), dtype=torch.uint8) * (os.environ.get("RANK") == "0"))

    def training_step(self, batch):
        self.log("train_loss", loss := super().training_step(batch))
        with open(reports / f"{socket.gethostname()}.steps", "a") as file:
            print(self.current_epoch, self.trainer.world_size, len(batch[0]), file=file)
        return loss


recovery = {"heartbeat_timeout": 4, "resume_folder": disk, "max_restarts": 0}
trainer = L.Trainer(
    strategy=DistrainStrategy(min_workers=1, recovery=recovery, timeouts={"startup": float(os.environ["STARTUP"])}),
    accelerator="cpu",
    default_root_dir=disk,
    max_epochs=int(os.environ["EPOCHS"]),
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Module(), DataLoader(ledger_job.samples(), 8), DataLoader(ledger_job.samples(), 100))
