"""A job that grows ends with the weights of one process on its founders' global batch."""

import itertools
import os

import growing
import lightning as L
import mortal
import planned
import pytest
import torch
import toy
from growing import Waiting, hosts, on_a_host, sizes
from harness import messages, outcomes, run_workers
from torch.utils.data import DataLoader, Subset
from toy import assert_match

each_front_end = pytest.mark.parametrize("front_end", planned.RUN)


def grow(front_end, kind, folder, founders, count, fate, settings=None, **options):
    variables = hosts(count, f"{founders}:4")
    run_workers(
        count, on_a_host, front_end, settings or {}, kind, folder, founders, fate, variables=variables, **options
    )
    return planned.ends(folder)


def assert_as_one_process(ends, workers, window=1):
    assert len(ends) == workers
    for index, expected in enumerate(planned.one_process(window)):
        assert_match([end[index] for end in ends], expected)


@each_front_end
@pytest.mark.parametrize("kind", ["indexed", "loader workers", "stateful", "shared stream"])
@pytest.mark.slow_grid
def test_a_third_host_takes_a_third_of_each_batch(tmp_path, front_end, kind):
    assert_as_one_process(grow(front_end, kind, tmp_path, 2, 3, Waiting(tmp_path, 2, 3)), 3)
    for host in range(3):
        assert sorted(set(sizes(tmp_path, host, 3)))[-1] == 2


@pytest.mark.slow
@each_front_end
def test_one_host_grows_to_three(tmp_path, front_end):
    assert_as_one_process(grow(front_end, "indexed", tmp_path, 1, 3, Waiting(tmp_path, 2, 3)), 3)
    assert max(sizes(tmp_path, 2, 3)) == 2


@pytest.mark.slow
@each_front_end
def test_a_job_that_has_grown_goes_on_without_its_first_host(tmp_path, front_end):
    fate, settings = Waiting(tmp_path, 2, 3, deaths={0: 10}), {"recovery": {"max_restarts": 0}}
    variables = hosts(3, "2:3")
    first, *others = outcomes(3, on_a_host, front_end, settings, "indexed", tmp_path, 2, fate, variables=variables)
    assert others == [None, None], (first, others)
    assert_as_one_process(planned.ends(tmp_path), 2)
    assert max(sizes(tmp_path, 2, 2)) == 3


@pytest.mark.slow
def test_growing_keeps_the_windows_of_accumulation(tmp_path):
    assert_as_one_process(grow("trainer", "indexed", tmp_path, 2, 3, Waiting(tmp_path, 2, 3), window=2), 3, window=2)


def in_two_phases(fabric, folder, fate, kind):
    """After the job has grown, it evaluates and then trains on a loader that is new."""
    net = torch.nn.Sequential(torch.nn.Linear(32, 2), torch.nn.BatchNorm1d(2)).double()
    model, optimizer = fabric.setup(net, mortal.sgd(net.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(Subset(planned.data(), range(40)), 4))
    fabric.strategy.restore({"model": model, "optimizer": optimizer, "loader": loader})

    def run(loader, is_training):
        samples = []
        with torch.set_grad_enabled(is_training):
            for batch in loader:
                fate.reach("forward" if is_training else "validation")
                samples += [] if is_training and fabric.strategy.is_stand_in_batch else batch[2].tolist()
                if is_training:
                    optimizer.zero_grad()
                    fabric.backward(toy.loss_of(model, batch))
                    optimizer.step()
        return samples

    run(loader, is_training=True)
    later = DataLoader(planned.data() if kind == "indexed" else planned.Stream(by_rank=False), 4)
    later = fabric.setup_dataloaders(later)
    passes = [run(later, is_training) for is_training in ((False, True) if kind == "indexed" else (True, False))]
    torch.save(passes, folder / f"{os.getpid()}.passes")


def two_phases_on_a_host(folder, fate, kind):
    mortal.as_in_a_notebook()
    growing.wait_until_asked(folder, 2)
    strategy = toy.DistrainFabricStrategy(recovery={"max_restarts": 0})
    L.Fabric(accelerator="cpu", strategy=strategy).launch(in_two_phases, folder, fate, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_loader_that_is_set_up_after_growing_gives_each_sample_once(tmp_path, kind):
    run_workers(3, two_phases_on_a_host, tmp_path, Waiting(tmp_path, 2, 3), kind, variables=hosts(3, "2:3"))
    by_worker = [torch.load(path) for path in tmp_path.glob("*.passes")]
    assert len(by_worker) == 3
    for parts in zip(*by_worker, strict=True):
        assert sorted(itertools.chain(*parts)) == list(range(planned.SAMPLES))
        assert all(parts)


@pytest.mark.slow
def test_a_lost_share_is_not_cut_into_single_samples(tmp_path):
    fate = Waiting(tmp_path, 2, 3, deaths={1: 8})
    outcomes(3, two_phases_on_a_host, tmp_path, fate, "indexed", variables=hosts(3, "2:3"))
    assert len(list(tmp_path.glob("*.passes"))) == 2


def die_and_start_again(folder, fate):
    """The first host's whole command ends, and is run again."""
    arguments = "trainer", {"recovery": {"max_restarts": 0}}, "indexed", folder, 2, fate
    if os.environ["TEST_HOST"] == "0":
        with pytest.raises(RuntimeError, match="The job has failed"):
            on_a_host(*arguments)
        fate.deaths_by_host.clear()
        planned.BATCH, planned.WORKERS = 2, 3
    on_a_host(*arguments)


@pytest.mark.slow
def test_the_first_host_joins_again_with_its_own_command(tmp_path):
    fate = growing.WaitingAfterALoss(tmp_path, deaths={0: 3})
    run_workers(2, die_and_start_again, tmp_path, fate, variables=hosts(2, "2:3"))
    assert_as_one_process(planned.ends(tmp_path), 2)


def without_a_token(folder):
    del os.environ["DISTRAIN_TOKEN"]
    on_a_host("fabric", {}, "indexed", folder, 1, None)


def test_a_job_that_can_grow_needs_a_token(tmp_path):
    [message] = messages(1, without_a_token, tmp_path, variables=hosts(1, "1:2"))
    assert "needs a token" in message
    assert "distrain token" in message
