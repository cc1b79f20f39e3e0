"""Streams of numbered samples."""

import itertools

import lightning as L
import toy
from torch.utils.data import IterableDataset, get_worker_info


class Stream(IterableDataset):
    """Yields what ``make()`` gives, split among a loader's processes."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        info = get_worker_info()
        return itertools.islice(self.make(), *((None,) if info is None else (info.id, None, info.num_workers)))


def flat(by_worker):
    return sorted(each for batches in by_worker for batch in batches for each in batch)


def until(front_end, steps, loader, path, resume=None):
    L.seed_everything(steps if resume else 1, verbose=False)
    module = toy.Module()
    if front_end == "trainer":
        trainer = toy.trainer(max_steps=steps)
        trainer.fit(module, loader(), ckpt_path=resume)
        trainer.save_checkpoint(path)
        return toy.weights(module)
    launched = toy.fabric()
    model, optimizer = launched.setup(module.net, module.configure_optimizers())
    state = {"model": model, "optimizer": optimizer, "loader": launched.setup_dataloaders(loader()), "step": 0}
    if resume:
        launched.load(resume, state)
    while state["step"] < steps:
        for batch in state["loader"]:
            optimizer.zero_grad()
            launched.backward(toy.loss_of(model, batch))
            optimizer.step()
            state["step"] += 1
            if state["step"] == steps:
                launched.save(path, state)
                break
    return toy.weights(module)
