"""A user's script for hosts that torchrun adds and removes: ``elastic_job.py SETTINGS [NUM_NODES]``.

It trains slowly until the file ``hurry`` exists. From its third step on, worker 0 writes the number of workers to
``among``, and the job's port to ``port``. Worker 1 dies if it finds the file ``die``, which it removes.
"""

import json
import os
import sys
import time
from pathlib import Path

import mortal
import torch
import toy
from torch.utils.data import DataLoader

steps = 0


def loss(model, batch):
    global steps
    steps += 1
    if steps > 2 and trainer.is_global_zero:
        Path("port.part").write_text(os.environ["MASTER_PORT"])
        Path("port.part").rename("port")
        Path("among").write_text(str(trainer.world_size))
    if toy.rank() == 1 and Path("die").exists():
        Path("die").unlink()
        mortal.die()
    time.sleep(0 if Path("hurry").exists() else 0.4)
    return toy.loss_of(model, batch)


trainer = toy.trainer(json.loads(sys.argv[1]), max_epochs=20, num_nodes=int([*sys.argv, 1][2]))
trainer.fit(module := toy.Module(optimizer=mortal.sgd, loss=loss), DataLoader(toy.data(), 4))
torch.save(toy.weights(module), f"weights{trainer.global_rank}.pt")
Path("done").touch()
