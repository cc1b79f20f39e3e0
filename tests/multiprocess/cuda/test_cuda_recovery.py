"""Workers on GPUs are lost and replaced. NCCL does not notice a loss, so its communicators must be aborted."""

import mortal
import planned
import pytest
import toy
from gpu_jobs import each_backend, on_gpus, skip_without_gpus
from harness import run_alone
from mortal import STRATEGIES, Fate
from replacements import all_weights
from torch.utils.data import DataLoader

pytestmark = pytest.mark.cuda


each_lightning_front_end = pytest.mark.parametrize("front_end", planned.RUN)


class Contrary(toy.Module):
    def on_before_backward(self, loss):
        if toy.rank() and self.global_step == 2:
            self.trainer.strategy.barrier()


def fit_with_a_disagreement(backend):
    trainer = toy.trainer({"backend": backend}, max_epochs=1)
    with pytest.raises(RuntimeError, match="barrier") as caught:
        trainer.fit(Contrary(), DataLoader(toy.data(), 2))
    return caught.type.__name__


@each_backend
def test_a_bucket_without_a_partner_does_not_hold_up_the_error(backend):
    assert on_gpus(fit_with_a_disagreement, backend) == ["CommunicationError"] * 2


class Mortal(toy.Module):
    def on_train_batch_start(self, batch, batch_idx):
        if toy.rank() == 0 and batch_idx == 2:
            mortal.die()


def fit_with_a_death(backend):
    trainer = toy.trainer({"backend": backend, "min_workers": 1}, max_epochs=1)
    trainer.fit(module := Mortal(), DataLoader(toy.data(16), 2))
    return toy.weights(module)


@each_backend
def test_the_survivor_equals_one_process(backend):
    expected = toy.one_process(toy.combined(toy.data(16), 4, epochs=1))
    toy.assert_match(on_gpus(fit_with_a_death, backend)[1:], expected, 1e-9)


@each_lightning_front_end
@pytest.mark.parametrize(
    "death", [("the gradient exchange", 9), ("the metric", 2), ("the broadcast of the model", 1)], ids=str
)
@pytest.mark.slow_grid
def test_a_death_in_a_collective_leaves_no_garbage_in_the_survivors(front_end, death, tmp_path):
    on_gpus(mortal.RUN[front_end], {"min_workers": 1}, tmp_path, Fate({0: death}), workers=3)
    expected = mortal.Diary(tmp_path).one_process(lambda step, _: mortal.schedule(step))
    toy.assert_match(all_weights(tmp_path, 2), expected, 1e-9)


@each_lightning_front_end
@each_backend
@pytest.mark.slow_grid
def test_a_killed_worker_is_replaced_and_the_job_equals_one_process(front_end, backend, tmp_path):
    skip_without_gpus(planned.WORKERS)
    settings, fate = {"min_workers": 1, "backend": backend}, Fate({1: ("forward", 4)}, pace=0.2)
    run_alone(planned.supervised, front_end, settings, "indexed", tmp_path, fate)
    assert len(planned.ends(tmp_path)) == planned.WORKERS, (tmp_path / "errors").read_text()
    toy.assert_match(planned.ends(tmp_path), planned.one_process(), 1e-9)


@each_lightning_front_end
@pytest.mark.parametrize("strategy", ["compressed", "powersgd", "parameter_server", "streaming", "asynchronous"])
@pytest.mark.slow_grid
@pytest.mark.slow
def test_under_other_strategies_a_replacement_ends_like_the_others_and_they_learn(front_end, strategy, tmp_path):
    skip_without_gpus(3)
    settings, fate = {"num_workers": 3, "min_workers": 1} | STRATEGIES[strategy], Fate({1: ("forward", 7)}, pace=0.3)
    run_alone(mortal.supervised, front_end, settings, tmp_path, fate)
    toy.assert_identical(weights := all_weights(tmp_path, 3))
    net, batch = toy.network(), mortal.data().tensors
    before = toy.loss_of(net, batch)
    net.load_state_dict(weights[0])
    assert toy.loss_of(net, batch) < before / 2
