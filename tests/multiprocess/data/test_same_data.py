"""Workers start from one seed, follow worker 0's order, and refuse data that still differs."""

import os
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
import toy
from harness import messages, run_program, run_workers
from streams import flat, until
from torch.utils.data import DataLoader, DistributedSampler, Sampler, Subset, SubsetRandomSampler, random_split
from toy import assert_match, data, rank, seen_in

from lightning_distrain.rng import seeds

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)
SPLITS = {
    "torch": lambda: list(random_split(range(100), [80, 20])[0]),
    "numpy": lambda: np.random.permutation(100)[:80].tolist(),
    "python": lambda: random.sample(range(100), 80),
}


def as_a_fresh_process():
    """The tests' workers are forks of one process, and would have its seeds."""
    seeds.seed_torch(int.from_bytes(os.urandom(7)))
    seeds.seed_numpy(int.from_bytes(os.urandom(7)))


def split_in_the_job(front_end, library):
    as_a_fresh_process()
    drawn = []
    seen = seen_in(front_end, lambda: drawn.extend(SPLITS[library]()) or DataLoader(drawn, 4, shuffle=True))
    return seen, drawn


@each_front_end
@pytest.mark.parametrize("library", SPLITS)
def test_an_unseeded_split_is_the_same_on_all_workers(front_end, library):
    seen, drawn = zip(*run_workers(2, split_in_the_job, front_end, library), strict=True)
    assert drawn[0] == drawn[1]
    assert flat(seen) == sorted(drawn[0])


def python_seeded_by_rank():
    torch.manual_seed(0)
    random.seed(rank())
    toy.fabric().barrier()  # Or worker 0 may exit, with its store, while the other still connects.
    return random.random()


def test_a_seed_of_pythons_generator_alone_stays():
    assert run_workers(2, python_seeded_by_rank) == [random.Random(seed).random() for seed in range(2)]


class Logging(toy.Module):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("total", batch.sum().float(), on_step=True, on_epoch=True, reduce_fx="sum", sync_dist=True)


def with_two_validation_loaders():
    results = toy.trainer().validate(Logging(), [DataLoader(range(9), 2), with_own_generator("numpy")], verbose=False)
    return [total for each in results for total in each.values()]


def test_an_order_is_sent_in_time_for_a_later_validation_loader():
    assert run_workers(2, with_two_validation_loaders) == [[sum(range(9)), sum(range(24))]] * 2


def seeded_by_rank():
    torch.manual_seed(rank())
    np.random.seed(rank())
    random.seed(rank())
    toy.fabric().barrier()  # Or worker 0 may exit, with its store, while the other still connects.
    return float(torch.rand(())), np.random.random(), random.random()


def test_seeds_that_the_user_has_set_stay():
    for seed, drawn in enumerate(run_workers(2, seeded_by_rank)):
        own = torch.rand((), generator=torch.Generator().manual_seed(seed))
        assert drawn == (float(own), np.random.RandomState(seed).random(), random.Random(seed).random())


SCRIPT = """
import numpy as np, torch, toy
data = torch.utils.data.random_split(np.random.permutation(50), [40, 10])[0]
launched = toy.fabric(devices=2)
batches = launched.setup_dataloaders(torch.utils.data.DataLoader(data, 4))
seen = launched.all_gather(torch.cat(list(batches)))
assert sorted(seen.flatten().tolist()) == sorted(data)
"""


@pytest.mark.slow
def test_workers_that_we_start_repeat_a_split_at_the_top_of_the_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert "Error" not in run_program(sys.executable, "train.py", cwd=tmp_path)


class OwnGenerator(Sampler):
    def __init__(self, kind, seed, size=24):
        self.size = size
        self.rng = {"numpy": np.random.default_rng, "python": random.Random, "none": lambda _: None}[kind](seed)

    def __len__(self):
        return self.size

    def __iter__(self):
        (self.rng or np.random.default_rng()).shuffle(order := list(range(self.size)))
        return iter(order)


def with_own_generator(kind, dataset=range(24), **options):
    return DataLoader(dataset, 2, sampler=OwnGenerator(kind, rank()), **options)


@each_front_end
@pytest.mark.parametrize("kind", ["numpy", "python", "none"])
@pytest.mark.parametrize("processes", [0, 1])
def test_all_follow_worker_0s_order(front_end, kind, processes):
    by_worker = run_workers(3, seen_in, front_end, partial(with_own_generator, kind, num_workers=processes), epochs=2)
    steps = [sorted(each for batch in step for each in batch) for step in zip(*by_worker, strict=True)]
    assert flat([steps[:4]]) == flat([steps[4:]]) == list(range(24))
    if kind != "none":
        alone = DataLoader(range(24), 6, sampler=OwnGenerator(kind, 0))
        assert steps == [sorted(batch.tolist()) for _ in range(2) for batch in alone]


@each_front_end
@pytest.mark.parametrize(("kind", "stop"), [("numpy", 8), ("python", 6)])
def test_such_an_order_resumes_exactly(front_end, kind, stop, tmp_path):
    loader = partial(with_own_generator, kind, data())
    run_workers(2, until, front_end, stop, loader, tmp_path / "half.ckpt")
    resumed = run_workers(2, until, front_end, 16, loader, tmp_path / "end.ckpt", tmp_path / "half.ckpt")
    assert_match(resumed, run_workers(2, until, front_end, 16, loader, tmp_path / "whole.ckpt")[0], 0)


def by_rank(count=24):
    return random.Random(rank()).sample(range(32), count)


class Files:
    def __init__(self, names, folder="/data", noise=0.0):
        self.names, self.folder, self.noise = names, folder, noise

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        noise = self.noise * np.random.default_rng().random() + random.random()
        return self.names[index], f"{self.folder}/{self.names[index]}.png", noise


DIFFERENT = {
    "subset": lambda: DataLoader(Subset(range(32), by_rank())),
    "tensor": lambda: DataLoader(torch.tensor(by_rank()).float()),
    "files": lambda: DataLoader(Files(by_rank(32)), num_workers=1),
    "sampler": lambda: DataLoader(range(32), sampler=SubsetRandomSampler(by_rank())),
    "distributed_sampler": lambda: DataLoader(each := Subset(range(32), by_rank()), sampler=DistributedSampler(each)),
}


def train_on(front_end, name):
    return seen_in(front_end, DIFFERENT[name])


@each_front_end
@pytest.mark.parametrize("name", DIFFERENT)
def test_data_that_differs_is_refused(front_end, name):
    for message in messages(2, train_on, front_end, name):
        assert "cannot be shared out" in message
        assert "seed_everything" in message


def in_another_folder(front_end):
    loader = partial(DataLoader, Files(range(24), f"/host{rank()}", noise=1.0), 4)
    return seen_in(front_end, loader, note=lambda batch: batch[0].tolist())


@each_front_end
def test_paths_and_augmentations_may_differ(front_end):
    assert flat(run_workers(2, in_another_folder, front_end)) == list(range(24))
