"""What has been learnt outlasts errors, signals and the loss of a host's disk."""

import os
import shutil
import signal
import sys
import time

import mortal
import planned
import pytest
import torch
import toy
from harness import Program, free_port, messages, on_hosts, outcomes, run_alone, run_workers
from mortal import Diary, Fate, reports
from planned import RUN, WORKERS
from survivors import assert_each_sample_once, each_front_end
from torch.utils.data import DataLoader, Subset

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership.elastic.claims import Claims
from lightning_distrain.membership.elastic.view import Division, View


class Corrupt(Subset):
    def __getitems__(self, indices):
        if 26 in indices:
            raise OSError("sample 26 is corrupt")
        return super().__getitems__(indices)

    def __getitem__(self, index):
        return self.__getitems__([index])[0]


def with_a_corrupt_sample(front_end, settings, folder):
    planned.data = lambda: Corrupt(mortal.data(), range(planned.SAMPLES))
    planned.supervised(front_end, settings, "indexed", folder, Fate())


@each_front_end
@pytest.mark.parametrize("least", [1, WORKERS])
def test_a_corrupt_sample_ends_the_job_with_its_error_and_a_checkpoint(front_end, least, tmp_path):
    settings = {"min_workers": least, "recovery": {"resume_folder": tmp_path / "resume"}}
    [error] = outcomes(1, with_a_corrupt_sample, front_end, settings, tmp_path, variables=[{}])
    assert error.message.endswith("The first cause: worker 2 failed with OSError: sample 26 is corrupt")
    assert os.listdir(tmp_path / "resume") == ["failure-step=4.ckpt"]
    run_workers(WORKERS, RUN[front_end], settings, "indexed", tmp_path, Fate())
    toy.assert_match(planned.ends(tmp_path), planned.one_process())


class Raising(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == self._deaths[0]
        if place == self._deaths[0] and self._count == self._deaths[1]:
            raise ZeroDivisionError


@each_front_end
@pytest.mark.parametrize("where", [("forward", 14), ("validation", 5)], ids=str)
@pytest.mark.slow
def test_an_error_on_all_workers_at_once_leaves_a_checkpoint(front_end, where, tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path / "resume"}}
    (whole := tmp_path / "whole").mkdir()
    run_workers(3, mortal.RUN[front_end], {"min_workers": 1}, whole, Fate())
    results = outcomes(3, mortal.RUN[front_end], settings, tmp_path, Raising(where))
    assert {each.kind for each in results} == {"ZeroDivisionError"}
    before = Diary(tmp_path).samples_drawn()
    run_workers(3, mortal.RUN[front_end], settings, tmp_path, Fate())
    assert Diary(tmp_path).samples_drawn() - before == {"forward": 2 * 62 - 12, "validation": 62}[where[0]]
    toy.assert_match([each["weights"] for each in reports(tmp_path)], reports(whole)[0]["weights"])


class Misconfigured(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "forward"
        if toy.rank() == 1 and self._count == 2:
            raise ConfigurationError("a setting cannot work")
        super().reach(place, is_collective)


def test_a_worker_with_bad_settings_is_not_replaced(tmp_path):
    run_alone(planned.supervised, "trainer", {"min_workers": 1}, "indexed", tmp_path, Misconfigured(pace=0.1))
    errors = (tmp_path / "errors").read_text()
    assert ("is not replaced, because its settings" in errors, "Starting replacement" in errors) == (True, False)
    toy.assert_match(planned.ends(tmp_path), planned.one_process())


@each_front_end
def test_the_requeue_signal_to_one_worker_stops_all_with_a_checkpoint(front_end, tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path / "resume"}}
    fate = Fate({1: ("forward", 5)}, signal.SIGUSR1)
    assert messages(WORKERS, RUN[front_end], settings, "loader workers", tmp_path, fate) == ["143"] * WORKERS
    run_workers(WORKERS, RUN[front_end], settings, "loader workers", tmp_path, Fate())
    toy.assert_match(planned.ends(tmp_path), planned.one_process())


def with_long_evaluations(folder, signalled=None):
    """The scheduler is stepped between an epoch's end and its evaluation."""
    fabric = toy.fabric({"min_workers": 2, "recovery": {"resume_folder": folder}})
    model, optimizer = fabric.setup(net := toy.network(), toy.sgd(net.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    training, validation = fabric.setup_dataloaders(DataLoader(toy.data(), 2), DataLoader(torch.arange(400.0), 2))
    fabric.strategy.restore(state := {"scheduler": scheduler, "epoch": 0, "totals": []})
    for epoch in range(state["epoch"], 2):
        state["epoch"], total = epoch, torch.zeros(())
        for batch in training:
            optimizer.zero_grad()
            fabric.backward(toy.loss_of(model, batch))
            optimizer.step()
        scheduler.step()
        with torch.no_grad():
            for index, batch in enumerate(validation):
                total += batch.sum()
                if signalled is not None:
                    assert index < 50
                    time.sleep(0.2)
                    mortal.die(signal.SIGTERM) if (toy.rank(), index) == (signalled, 1) else None
        state["totals"].append(int(fabric.all_reduce(total, reduce_op="sum")))
    return toy.weights(net), state["totals"]


def test_sigterm_in_a_hand_written_evaluation_gives_a_checkpoint_that_resumes_exactly(tmp_path):
    assert messages(2, with_long_evaluations, tmp_path, signalled=1) == ["143"] * 2
    expected = toy.one_process(toy.combined(toy.data(), 4), multiplier=lambda step: 0.5 ** (step // 6))
    toy.assert_match(run_workers(2, with_long_evaluations, tmp_path), (expected, [sum(range(400))] * 2))


def with_own_folders(front_end, folder, fate):
    settings = {"min_workers": 1, "recovery": {"resume_folder": folder / f"host{toy.rank()}"}}
    mortal.RUN[front_end](settings, folder, fate)


@each_front_end
def test_each_host_keeps_a_copy_from_which_the_job_resumes_exactly(front_end, tmp_path):
    hosts = on_hosts(1, 1)
    outcomes(2, with_own_folders, front_end, tmp_path, Fate(dict.fromkeys([0, 1], ("forward", 20))), variables=hosts)
    assert os.listdir(tmp_path / "host1") == ["host1-step=16.ckpt"]
    shutil.rmtree(tmp_path / "host0")
    before = Diary(tmp_path).samples_drawn()
    run_workers(2, with_own_folders, front_end, tmp_path, Fate(), variables=on_hosts(1, 1))
    assert Diary(tmp_path).samples_drawn() - before == 2 * mortal.SAMPLES
    expected = Diary(tmp_path).one_process(lambda step, _: mortal.schedule(step))
    toy.assert_match([each["weights"] for each in reports(tmp_path)], expected)
    assert_each_sample_once(Diary(tmp_path))


def test_hosts_that_share_the_folder_write_no_copies(tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path / "checkpoints"}}
    run_workers(2, mortal.fit, settings, tmp_path, Fate(), epochs=1, variables=on_hosts(1, 1))
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["epoch=0-step=16.ckpt", "last.ckpt"]


@pytest.fixture
def object_store(tmp_path):
    """The variables with which s3fs reaches a local server that has one bucket."""
    import s3fs

    url = f"http://127.0.0.1:{(port := free_port())}"
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    with Program(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, cwd=tmp_path) as server:
        server.wait_for(lambda: "Running on" in server.output)
        store = s3fs.S3FileSystem(endpoint_url=url, key="test", secret="test", use_listings_cache=False)
        store.mkdir("bucket")
        yield store, keys | {"AWS_ENDPOINT_URL": url, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def claim_as(is_second):
    view = View(1, (), 1, divisions=(Division("parent", is_second),))
    return [Claims([], 10).claim(view, ["s3://bucket/run"]) for _ in range(2)]


@pytest.mark.slow
def test_the_resume_folder_may_be_on_an_object_store(object_store, tmp_path):
    store, variables = object_store
    for front_end in RUN:
        (folder := tmp_path / front_end).mkdir()
        settings = {"min_workers": 1, "recovery": {"resume_folder": f"s3://bucket/{front_end}/"}}
        for fate in (Fate({0: ("forward", 3)}, signal.SIGUSR1), Fate({0: ("forward", 8)}, signal.SIGUSR1), Fate()):
            store.pipe_file(f"bucket/{front_end}/torn.ckpt", b"PK, and no more")
            hosts = [each | variables for each in on_hosts(2, 1)]
            results = outcomes(WORKERS, RUN[front_end], settings, "indexed", folder, fate, variables=hosts)
            assert {each and each.message for each in results} == {"143" if fate._deaths else None}, results
        toy.assert_match(planned.ends(folder), planned.one_process())
        assert len((folder / "0.sizes").read_text().split()) == planned.steps_of(1)
    claims = [run_workers(1, claim_as, is_second, variables=[variables])[0] for is_second in (True, False)]
    assert claims == [[True, True], [False, False]]
