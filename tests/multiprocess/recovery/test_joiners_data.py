"""A worker that joins may have another batch size, and goes on where the others are in a stream that they share."""

import os
from functools import partial

import mortal
import pytest
import toy
from harness import run_alone
from mortal import Diary, Fate, supervised
from replacements import all_weights
from streams import Stream
from survivors import assert_each_sample_once, each_front_end
from torch.utils.data import DataLoader

SETTINGS = {"num_workers": 3, "min_workers": 1}


def scheduled(step, _):
    return mortal.schedule(step)


def size():
    return 2 * (1 + toy.rank() % 2) if mortal.is_original() else int(os.environ["SIZE"])


def with_own_batch_sizes(front_end, folder, joiners_size):
    os.environ["SIZE"] = str(joiners_size)
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    mortal.DataLoader = lambda dataset, _, **options: DataLoader(dataset, size(), **options)
    if front_end == "trainer":  # Its loaders would be made before the workers are.
        loaders, mortal.loaders = mortal.loaders, tuple
        mortal.Module.train_dataloader = lambda _: loaders()[0]
        mortal.Module.val_dataloader = lambda _: loaders()[1]
    return supervised(front_end, SETTINGS, folder, Fate({1: ("forward", 3)}, pace=0.1))


@each_front_end
@pytest.mark.parametrize(("joiners_size", "workers"), [(5, 3), (3, 2)])
def test_a_replacement_reads_its_shares_batch_size_or_is_refused(front_end, joiners_size, workers, tmp_path):
    run_alone(with_own_batch_sizes, front_end, tmp_path, joiners_size)
    diary = Diary(tmp_path)
    toy.assert_match(all_weights(tmp_path, workers), diary.one_process(scheduled))
    assert_each_sample_once(diary)
    assert {len(samples) for _, _, samples, _ in diary.steps()} == {8, mortal.SAMPLES % 8}
    is_refused = "its batch size is 3, and the worker that it replaces had 4" in (tmp_path / "errors").read_text()
    assert is_refused == (workers == 2)


def with_a_shared_stream(front_end, folder):
    mortal.DataLoader = lambda dataset, size, **_: DataLoader(Stream(partial(list, dataset)), size)
    return supervised(front_end, SETTINGS, folder, Fate({1: ("forward", 3)}, pace=0.3))


@each_front_end
def test_a_replacement_in_a_shared_stream(front_end, tmp_path):
    run_alone(with_a_shared_stream, front_end, tmp_path)
    diary = Diary(tmp_path)
    toy.assert_match(all_weights(tmp_path, 3), diary.one_process(scheduled))
    assert_each_sample_once(diary)
