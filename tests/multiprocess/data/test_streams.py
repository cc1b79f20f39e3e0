"""A stream that all workers share is split, and one that the user has split is left alone."""

import itertools
import random
import sys
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import toy
from harness import outcomes, run_program, run_workers
from streams import Stream, flat, until
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import assert_match, combined, data, one_process, rank, seen_in, train_with

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)


class Sized(Stream):
    def __len__(self):
        return len(self.make())


def loader_of(make, batch=4, kind=Stream, **options):
    return partial(DataLoader, kind(make), batch, **options)


def plain_loss(model, batch, _):
    return toy.loss_of(model, batch)


def samples():
    return list(data(29))


@each_front_end
@pytest.mark.parametrize("kind", [Stream, Sized])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"drop_last": True}, {"num_workers": 1, "drop_last": True}]
)
def test_a_shared_stream_equals_one_process(front_end, kind, options):
    results = run_workers(3, train_with, front_end, plain_loss, loader_of(samples, 4, kind, **options))
    assert_match(results, one_process(list(DataLoader(data(29), 12, drop_last="drop_last" in options)) * 2))


class Batches:
    def __iter__(self):
        return iter(combined(data(24), 4, 1))


def test_an_iterable_that_is_no_dataloader_is_shared_out():
    results = run_workers(2, train_with, "trainer", plain_loss, Batches)
    assert_match(results, one_process(combined(data(24), 8)))


def shuffled():
    return random.sample(range(40), 40)


def shuffled_then_split():
    return torch.randperm(40)[rank() :: 2].tolist()


def buffered_then_split():
    left = list(range(40))
    return itertools.islice((left.pop(random.randrange(len(left))) for _ in range(40)), rank(), None, 2)


def split_by_rank():
    return range(rank(), 40, 2)


@each_front_end
@pytest.mark.parametrize(
    "make", [partial(range, 40), shuffled, shuffled_then_split, buffered_then_split, split_by_rank]
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_each_sample_comes_once_in_each_epoch(front_end, make, options):
    by_worker = run_workers(2, seen_in, front_end, loader_of(make, **options), epochs=2)
    assert flat(each[:5] for each in by_worker) == flat(each[5:] for each in by_worker) == list(range(40))


def seeded_by_lightning(front_end):
    L.seed_everything(3, workers=True, verbose=False)
    return seen_in(front_end, loader_of(shuffled, num_workers=1))


@each_front_end
def test_lightnings_seeds_for_each_rank_do_not_hide_a_shared_stream(front_end):
    assert flat(run_workers(2, seeded_by_lightning, front_end)) == list(range(40))


def with_common_start(length):
    return [*range(length), *range(10_000 * (rank() + 1), 10_000 * (rank() + 1) + 8)]


@each_front_end
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_streams_that_only_begin_alike_lose_nothing(front_end, options):
    first, second = run_workers(2, seen_in, front_end, loader_of(partial(with_common_start, 24), **options))
    assert (flat([first]), flat([second])) == (
        [*range(24), *range(10_000, 10_008)],
        [*range(24), *range(20_000, 20_008)],
    )


def test_streams_that_part_after_the_comparison_are_an_error():
    results = outcomes(2, seen_in, "fabric", loader_of(partial(with_common_start, 2000), 500))
    told = [each.message for each in results]
    assert any("now the streams differ" in each for each in told)


class OneShot(IterableDataset):
    def __init__(self, indices):
        self.left = (index + 0 * random.random() for index in indices)

    def __iter__(self):
        return self.left


def one_shot(is_split):
    return DataLoader(OneShot(split_by_rank() if is_split else range(40)), 4)


@each_front_end
@pytest.mark.parametrize("is_split", [False, True])
def test_a_stream_that_can_be_read_only_once_loses_nothing(front_end, is_split):
    assert flat(run_workers(2, seen_in, front_end, partial(one_shot, is_split))) == list(range(40))


@each_front_end
def test_use_distributed_sampler_false_leaves_a_stream_whole(front_end):
    for seen in run_workers(2, seen_in, front_end, loader_of(partial(range, 12)), shard=False):
        assert flat([seen]) == list(range(12))


class KeepsItsPlace(IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next - 1


def in_short_passes(kind):
    left = iter(range(5000))
    stream = {"attribute": KeepsItsPlace(), "generator": OneShot(range(5000)), "closure": Stream(lambda: left)}[kind]
    loader = toy.fabric().setup_dataloaders(DataLoader(stream, 2))
    return [batch.tolist() for _ in range(3) for batch in itertools.islice(loader, 2)]


@pytest.mark.parametrize("kind", ["attribute", "generator", "closure"])
def test_the_comparison_takes_nothing_from_a_stream_that_keeps_its_place(kind):
    assert flat(run_workers(2, in_short_passes, kind)) == list(range(24))


def sized_closure(is_split):
    left = iter(indices := split_by_rank() if is_split else range(40))
    stream = Sized(lambda: left)
    Sized.__len__ = lambda _: len(indices)
    return DataLoader(stream, 4)


@each_front_end
@pytest.mark.parametrize("is_split", [False, True])
def test_a_sized_stream_whose_copy_shares_its_source_loses_nothing(front_end, is_split):
    assert flat(run_workers(2, seen_in, front_end, partial(sized_closure, is_split))) == list(range(40))


def augmented():
    return ((index, float(torch.rand((), dtype=torch.float64))) for index in split_by_rank())


def pairs(batch):
    return list(zip(*(part.tolist() for part in batch), strict=True))


@each_front_end
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_the_augmentations_of_a_split_stream_are_independent(front_end, options):
    indices, noise = zip(
        *flat(run_workers(2, seen_in, front_end, loader_of(augmented, **options), epochs=2, note=pairs)), strict=True
    )
    assert list(indices) == sorted([*range(40)] * 2)
    assert len(set(noise)) == 80


def from_shards(shards):
    for shard in shards:
        Path(f"worker {rank()} read {shard}").touch()
        yield from ({"id": 1100 * shard + index} for index in range(1100))


def hugging_face(front_end, shards, is_split):
    import datasets
    from datasets.distributed import split_dataset_by_node

    stream = datasets.IterableDataset.from_generator(from_shards, gen_kwargs={"shards": list(range(shards))})
    stream = split_dataset_by_node(stream, rank(), 2) if is_split else stream
    seen = seen_in(front_end, partial(DataLoader, stream, 275), note=lambda batch: batch["id"].tolist())
    return seen, {int(path.name.split()[-1]) for path in Path().glob(f"worker {rank()} *")}


@each_front_end
@pytest.mark.parametrize(("shards", "is_split"), [(4, False), (9, False), (3, False), (4, True)])
def test_a_hugging_face_stream_is_split_by_its_shards(front_end, shards, is_split):
    seen, read = zip(*run_workers(2, hugging_face, front_end, shards, is_split), strict=True)
    assert flat(seen) == list(range(1100 * shards))
    assert read[0] & read[1] <= ({0} if shards != 3 else {0, 1, 2})  # All read the start, to compare it.


def held_out(front_end):
    import datasets

    stream = datasets.IterableDataset.from_generator(from_shards, gen_kwargs={"shards": [0, 1]}).skip(1500).take(600)
    return seen_in(front_end, partial(DataLoader, stream, 100), note=lambda batch: batch["id"].tolist())


def test_a_hugging_face_stream_that_skips_and_takes_has_one_processs_samples():
    assert flat(run_workers(2, held_out, "fabric")) == list(range(1500, 2100))


def with_an_empty_shard():
    import datasets

    stream = datasets.IterableDataset.from_generator(from_shards, gen_kwargs={"shards": [0, 1]})
    loader = partial(DataLoader, stream.filter(lambda sample: sample["id"] < 1100), 275)
    return seen_in("fabric", loader, note=lambda batch: batch["id"].tolist())


def test_a_filter_may_empty_a_workers_shards():
    assert flat(run_workers(2, with_an_empty_shard)) == list(range(1100))


def shuffled_without_a_seed():
    import datasets

    stream = datasets.IterableDataset.from_generator(from_shards, gen_kwargs={"shards": [0, 1, 2]}).shuffle()
    return seen_in("fabric", partial(DataLoader, stream, 275))


def test_a_hugging_face_stream_that_is_shuffled_without_a_seed_is_refused():
    told = [each.message for each in outcomes(2, shuffled_without_a_seed)]
    assert all("shuffle(seed=0)" in each for each in told)


SCRIPT = """
import datasets, torch, toy
stream = datasets.Dataset.from_dict({"id": range(24)}).to_iterable_dataset(num_shards=4)
launched = toy.fabric(devices=2)
seen = torch.cat([batch["id"] for batch in launched.setup_dataloaders(torch.utils.data.DataLoader(stream, 3))])
assert sorted(launched.all_gather(seen).flatten().tolist()) == list(range(24))
"""


@pytest.mark.slow
def test_workers_that_are_no_forks_split_by_shards_too(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert "by its shards" in run_program(sys.executable, "train.py", cwd=tmp_path)


class Counting(toy.Module):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("total", float(batch.sum()), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        self.planned_steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def fit_and_validate():
    module, trainer = Counting(), toy.trainer(max_epochs=2)
    validation = [loader_of(partial(range, 9))(), DataLoader(range(9), 4), loader_of(partial(range, 11), 2, Sized)()]
    trainer.fit(module, loader_of(samples, 4, Sized)(), validation)
    return module.planned_steps, trainer.global_step, [float(each) for each in trainer.callback_metrics.values()]


def test_schedules_and_validation_see_a_shared_stream_once():
    assert run_workers(2, fit_and_validate) == [(8, 8, [36, 36, 55])] * 2


def validated_twice_an_epoch():
    generator, trainer = random.Random(0), toy.trainer(max_epochs=1, val_check_interval=0.5)
    trainer.fit(Counting(), DataLoader(data(), 2), loader_of(lambda: generator.sample(range(9), 9))())
    return float(trainer.callback_metrics["total"])


def test_two_validations_in_one_epoch_are_compared_each_by_itself():
    assert run_workers(2, validated_twice_an_epoch) == [36, 36]


def evaluated_in_fabric():
    launched = toy.fabric()
    with torch.no_grad():
        total = sum(int(batch.sum()) for batch in launched.setup_dataloaders(loader_of(partial(range, 9))()))
    return int(launched.all_reduce(torch.tensor(total), reduce_op="sum"))


def test_a_loop_evaluates_a_shared_stream_once():
    assert run_workers(2, evaluated_in_fabric) == [36, 36]


def noisy_shuffled():
    return ((inputs + torch.randn(32) / 10, targets) for inputs, targets in random.sample(samples(), 29))


@each_front_end
@pytest.mark.parametrize("stop", [2, 4, 6])
@pytest.mark.parametrize(
    "loader", [loader_of(noisy_shuffled), partial(StatefulDataLoader, Stream(samples), 4)], ids=["noisy", "stateful"]
)
def test_a_shared_stream_resumes_exactly(front_end, stop, loader, tmp_path):
    run_workers(2, until, front_end, stop, loader, tmp_path / "half.ckpt")
    resumed = run_workers(2, until, front_end, 11, loader, tmp_path / "end.ckpt", tmp_path / "half.ckpt")
    assert_match(resumed, run_workers(2, until, front_end, 11, loader, tmp_path / "whole.ckpt")[0], 0)


@each_front_end
def test_a_shared_stream_resumes_on_more_workers(front_end, tmp_path):
    run_workers(2, until, front_end, 2, loader_of(samples), tmp_path / "half.ckpt")
    resumed = run_workers(3, until, front_end, 4, loader_of(samples), tmp_path / "end.ckpt", tmp_path / "half.ckpt")
    assert_match(resumed, one_process([data()[:8], data()[8:16], data(29)[16:28], data(29)[28:]]))
