import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from lightning_distrain.data.sampler import ShardSampler

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def steps_of(source, workers, batch_size, drop_last=False, epoch=0, offset=0):
    shards = [ShardSampler(source, rank, workers, 7, batch_size, drop_last) for rank in range(workers)]
    for shard in shards:
        shard.set_epoch(epoch)
        shard.offset = offset
        assert offset or len(list(shard)) == len(shard)
    batches = [list(BatchSampler(shard, batch_size, drop_last)) for shard in shards]
    steps = [sorted(itertools.chain(*step)) for step in itertools.zip_longest(*batches, fillvalue=[])]
    assert len(steps) == shards[0].steps(offset)
    return steps


@seeded
@given(st.integers(1, 60), st.integers(1, 6), st.integers(1, 5), st.booleans(), st.integers(0, 3))
def test_each_step_is_one_process_s_batch(size, workers, batch_size, drop_last, epoch):
    source = RandomSampler(range(size))
    steps = steps_of(source, workers, batch_size, drop_last, epoch)
    assert steps == steps_of(source, 1, workers * batch_size, drop_last, epoch)
    assert drop_last or sorted(itertools.chain(*steps)) == list(range(size))


@seeded
@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 5), st.integers(0, 4))
def test_the_rest_of_an_epoch_can_go_to_another_number_of_workers(size, before, after, done):
    source = RandomSampler(range(size))
    steps = steps_of(source, before, 3)[:done] + steps_of(source, after, 3, offset=done * before * 3)
    assert sorted(itertools.chain(*steps)) == list(range(size))


class PythonShuffle:
    def __len__(self):
        return 40

    def __iter__(self):
        return iter(random.sample(range(40), 40))


@pytest.mark.parametrize(
    "source",
    [
        PythonShuffle(),
        RandomSampler(range(40), generator=torch.Generator()),
        WeightedRandomSampler([1.0] * 40, 40, replacement=False),
    ],
)
def test_any_random_sampler_is_dealt_once_anew_each_epoch_and_leaves_the_generators_alone(source):
    before = torch.get_rng_state(), random.getstate()
    first, second = steps_of(source, 3, 2, epoch=0), steps_of(source, 3, 2, epoch=1)
    assert sorted(itertools.chain(*first)) == list(range(40))
    assert first != second
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_an_endless_sampler():
    shard = ShardSampler(itertools.count(), 1, 2, 0, 4, False)
    assert list(itertools.islice(shard, 20_000)) == list(range(1, 40_000, 2))
