"""A user's script for the tests of launching and failing: ``job.py FRONT_END [KEY=VALUE ...]``."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import toy
from torch.utils.data import DataLoader

front_end, *pairs = sys.argv[1:]
options = dict(pair.split("=", 1) for pair in pairs)
settings = json.loads(options.get("settings", "{}"))
steps = 0


def loss(model, batch):
    global steps
    steps += 1
    own = torch.distributed.get_rank()
    if steps == 3:
        Path(f"pid{own}.part").write_text(str(os.getpid()))
        Path(f"pid{own}.part").rename(f"pid{own}")
    if steps == 5 and options.get("raises") == str(own):
        Path("raised").write_text(str(time.time()))
        raise ZeroDivisionError("the user's own mistake")
    if steps == 5 and options.get("sleeps") == str(own):
        time.sleep(1000)
    time.sleep(float(options.get("pause", 0)))
    return toy.loss_of(model, batch)


def network():
    return torch.nn.Linear(32, 2 + toy.rank()).double() if "differ" in options else toy.network()


def loader():
    return DataLoader(toy.data(), 2, num_workers=int(options.get("loader_workers", 0)))


weights = toy.train(front_end, settings, loader, network, loss=loss, epochs=int(options.get("epochs", 2)))
torch.save(weights, f"weights{torch.distributed.get_rank()}.pt")
if options.get("fails_afterwards") == str(torch.distributed.get_rank()):
    time.sleep(1)
    sys.exit(3)
