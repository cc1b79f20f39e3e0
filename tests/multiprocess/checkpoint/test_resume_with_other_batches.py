"""A place that counts batches is refused with another batch size, unless the epoch is over."""

import lightning as L
import pytest
import torch
import toy
from harness import messages, run_workers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

SAMPLES = 48


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


def loader_of(kind, size):
    everything = list(range(SAMPLES))
    own = everything[toy.rank() :: 2]
    if kind == "sampler":
        return DataLoader(everything, size, sampler=DistributedSampler(everything, 2, toy.rank()))
    if kind == "several":
        return [DataLoader(everything, size), DataLoader(everything, size)]
    if kind == "shared batches":
        return DataLoader(Numbers(everything), size, num_workers=1)
    return DataLoader({"split": own, "own stream": Numbers(own), "ours": everything}[kind], size)


def train(front_end, kind, size, path, save_after=None):
    """The samples that a run of two epochs trains on until it saves, or that one trains on after it has resumed."""
    seen, loader, shard = [], loader_of(kind, size), kind not in ("split", "own stream")

    def loss(model, batch, strategy):
        if not strategy.is_stand_in_batch:
            seen.append((batch if isinstance(batch, torch.Tensor) else batch[0]).tolist())
        return toy.loss_of(model, toy.data(2)[:])

    if front_end == "trainer":

        class Save(L.Callback):
            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == save_after:
                    trainer.save_checkpoint(path)

        trainer = toy.trainer(max_epochs=2, use_distributed_sampler=shard, callbacks=[Save()])
        trainer.fit(toy.Stepped(loss=loss), loader, ckpt_path=None if save_after else path)
    else:
        fabric, net = toy.fabric(), toy.network()
        model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
        state = {"optimizer": optimizer, "loader": fabric.setup_dataloaders(loader, use_distributed_sampler=shard)}
        if not save_after:
            fabric.load(path, state)
        for batch in (each for _ in range(2) for each in state["loader"]):
            fabric.backward(loss(model, batch, fabric.strategy))
            optimizer.step()
            optimizer.zero_grad()
            if len(seen) == save_after:
                fabric.save(path, state)
    return [sample for batch in seen[:save_after] for sample in batch]


def each_sample_twice(*runs):
    return sorted(sample for run in runs for own in run for sample in own) == sorted([*range(SAMPLES)] * 2)


KINDS = ("split", "sampler", "own stream", "shared batches")
CASES = [*((front_end, kind) for front_end in toy.STRATEGY_FRONT_ENDS for kind in KINDS), ("trainer", "several")]


@pytest.mark.parametrize(("front_end", "kind"), CASES)
def test_inside_an_epoch_it_is_refused(front_end, kind, tmp_path):
    before = run_workers(2, train, front_end, kind, 2, tmp_path / "a", 3)
    for message in messages(2, train, front_end, kind, 4, tmp_path / "a"):
        assert "batch size" in message
    assert each_sample_twice(before, run_workers(2, train, front_end, kind, 2, tmp_path / "a"))


@pytest.mark.parametrize(
    ("front_end", "kind"), [each for each in CASES if each[0] == "trainer" or each[1] in KINDS[:2]]
)
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.slow_grid
def test_after_the_last_batch_the_next_epoch_follows(front_end, kind, size, tmp_path):
    before = run_workers(2, train, front_end, kind, 2, tmp_path / "a", 12)
    assert each_sample_twice(before, run_workers(2, train, front_end, kind, size, tmp_path / "a"))


@pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)
def test_a_loader_that_we_shard_goes_on_by_sample(front_end, tmp_path):
    before = run_workers(2, train, front_end, "ours", 2, tmp_path / "a", 3)
    assert each_sample_twice(before, run_workers(2, train, front_end, "ours", 4, tmp_path / "a"))
