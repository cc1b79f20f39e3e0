"""auto_tune: what it chooses on a link that the test describes, and that a change of setting loses nothing."""

import time
from dataclasses import replace
from functools import partial

import local_rule
import mortal
import pytest
import torch
import toy
from harness import messages, on_hosts, outcomes, run_alone, run_workers
from hypothesis import given, settings
from hypothesis import strategies as st
from local_jobs import local
from overrides import overridden
from replacements import all_weights
from scripted_link import CRAWLING, FAST, SLOW, SLOWER, Heard, script_link
from timed_jobs import each_front_end, train
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import DistributedConfig, DistributedTrainer
from lightning_distrain.compression import build_compressor
from lightning_distrain.compression.registry import DEFAULT
from lightning_distrain.engine import tuning
from lightning_distrain.local_sgd.streaming_diloco import StreamingDiLoCo
from lightning_distrain.telemetry import costs, probe, tuner
from lightning_distrain.telemetry.codecs import LADDER, Codecs
from lightning_distrain.telemetry.costs import Cluster, Codec, Setting, Workload
from lightning_distrain.telemetry.overrides import as_overrides
from lightning_distrain.telemetry.quality import steps_needed

TUNED = {"auto_tune": True}


def tuned_run(front_end, config, *rates, epochs=2):
    script_link(*rates)
    heard = Heard()
    face, net = train(front_end, TUNED | config, epochs=epochs)
    return toy.weights(net), heard.names, heard.choices, face._engine.replica.in_force


@each_front_end
def test_on_a_fast_link_it_equals_one_process(front_end):
    weights, names, *_ = zip(*run_workers(2, tuned_run, front_end, {}, FAST), strict=True)
    toy.assert_match(weights, toy.one_process(toy.combined(toy.data(), 4)))
    assert names == (["uncompressed"], [])


@pytest.mark.parametrize(
    ("config", "rate", "chosen"),
    [
        ({}, FAST, "uncompressed"),
        ({}, 7e4, "bf16"),
        ({}, SLOW, "8 bits"),
        ({}, SLOWER, "2 bits, every 2 steps, merged 1 step later"),
        ({"gradient_compression": False}, SLOWER, "uncompressed, every 4 steps, merged 2 steps later"),
        ({"local_steps": {"inner_lr_scale": 2}}, SLOWER, "2 bits, every 2 steps, merged 1 step later"),
        ({"local_steps": {"outer_optimizer": "average"}}, FAST, "uncompressed"),
        ({"compressor": "topk"}, FAST, "topk(density=0.01)"),
        ({"sync_frequency": 1}, SLOWER, "8 bits"),
        ({"sync_frequency": 3, "local_steps": {"outer_momentum": 0.5}}, 2.5e4, "bf16, every 3 steps"),
    ],
)
def test_it_keeps_what_the_user_set_and_prints_what_pins_the_rest(config, rate, chosen):
    weights, names, texts, in_force = zip(*run_workers(2, tuned_run, "plain", config, rate), strict=True)
    toy.assert_identical(weights)
    assert (names[0], in_force[0]) == ([chosen], in_force[1])
    keywords = eval(f"dict({texts[0][0].partition('To pin it: ')[2]})")
    own = [f"distributed.{key}={value}" for key, value in (TUNED | config).items() if key != "local_steps"]
    own += [f"distributed.local_steps.{key}={value}" for key, value in config.get("local_steps", {}).items()]
    overrides = as_overrides(DistributedConfig(**TUNED | config), keywords)
    for pinned in (DistributedConfig(**TUNED | config | keywords), overridden(*own, *overrides)):
        assert replace(pinned, sync_frequency=pinned.sync_frequency or 1) == in_force[0]


def first_steps(front_end, rate):
    script_link(rate)
    tuner.FIRST_STEPS = 100
    return toy.train(front_end, TUNED)


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
def test_on_a_slow_link_the_steps_before_the_choice_are_compressed(front_end):
    expected = run_workers(2, toy.train, front_end, {"gradient_compression": True}, strategy="all_reduce")[0]
    toy.assert_match(run_workers(2, first_steps, front_end, SLOWER, strategy="all_reduce"), expected)


@pytest.mark.parametrize(("size", "megabits", "expected"), [(6e6, 100, True), (6e6, 1000, False), (3e10, 1e5, False)])
def test_when_it_starts_compressed(size, megabits, expected):
    assert tuner.should_start_compressed(size, Cluster(2, 2, megabits * 1e6 / 8)) == expected


def with_a_slow_real_link(front_end):
    script_link(CRAWLING)
    tuning.measure_link = lambda *args: replace(probe.measure_link(*args), bytes_per_second=CRAWLING)
    heard = Heard()
    return toy.train(front_end, TUNED, optimizer=torch.optim.Adam), heard.choices


@pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)
def test_on_one_host_it_stays_exact_and_between_hosts_it_takes_local_steps(front_end):
    weights, choices = zip(*run_workers(2, with_a_slow_real_link, front_end), strict=True)
    toy.assert_match(weights, toy.one_process(toy.combined(toy.data(), 4), optimizer=torch.optim.Adam))
    assert "On one host" in choices[0][0]
    _, between_hosts = run_workers(2, with_a_slow_real_link, front_end, variables=on_hosts(1, 1))[0]
    assert "sync_frequency=" in between_hosts[0]


def test_it_stays_exact_for_a_small_gain():
    """The exchange adds 13% to a step, which is over the 8% that count as hidden."""
    weights, names, *_ = zip(*run_workers(2, tuned_run, "trainer", {}, 1e5), strict=True)
    toy.assert_match(weights, toy.one_process(toy.combined(toy.data(), 4)))
    assert names[0] == ["uncompressed"]


def test_local_steps_that_it_chooses_equal_their_simulation():
    weights, *_ = zip(*run_workers(2, tuned_run, "trainer", {"gradient_compression": False}, SLOWER), strict=True)
    rule = local(4, 1, 0.5, outer_optimizer="isotropic", start=tuner.FIRST_STEPS + 1, overlap=2)
    toy.assert_match(weights, local_rule.simulate(local_rule.shares(24, 2), rule))


def test_it_changes_only_for_a_link_that_stays_changed():
    rates = [FAST, SLOWER, FAST, 1.4e5, 1.4e5, SLOW, SLOW, 5.5e4, 5.5e4, FAST, FAST]
    weights, names, *_ = zip(*run_workers(2, tuned_run, "fabric", {}, *rates, epochs=5), strict=True)
    toy.assert_identical(weights)
    assert names[0] == ["uncompressed", "8 bits", "uncompressed"]


@pytest.mark.parametrize(
    ("is_first", "is_unsure", "is_gentlest", "pause"),
    [(True, False, True, float("inf")), (False, True, True, 10), (True, False, False, 50), (False, False, False, 200)],
)
def test_when_it_measures_again(is_first, is_unsure, is_gentlest, pause):
    assert tuner.pause_after(1.0, is_first, is_unsure, is_gentlest) == pause


def pull_of(rank, step):
    return torch.randn(160, 128, dtype=torch.float64, generator=torch.Generator().manual_seed(1000 * rank + step))


class Pulled(nn.Module):
    """Its gradient does not depend on its weights, so their sum is known whatever the path."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(160, 128, dtype=torch.float64))

    def forward(self, step):
        return (self.weight * pull_of(toy.rank(), step)).sum()


WANDERING = [rate for rate in (1e5, 3e5, 1e4, 2e3, 3e5, 2e4, FAST) for _ in range(2)][1:]
WANDERING_STEPS = 140


def wandering(config):
    script_link(*WANDERING)
    heard, net = Heard(), Pulled()
    trainer = DistributedTrainer(net, torch.optim.SGD(net.parameters(), lr=1), TUNED | config)
    for step in range(WANDERING_STEPS):
        trainer.training_step(net(step))
    return net.weight.detach(), heard.names, trainer.get_metrics().residual_norm


@pytest.mark.parametrize(
    ("hosts", "strategy"),
    [((1, 1), "all_reduce"), ((3,), "all_reduce"), ((3,), "parameter_server"), ((2, 2), "hierarchical")],
)
def test_no_residual_is_lost_from_setting_to_setting(hosts, strategy):
    workers = sum(hosts)
    config = {"sync_strategy": strategy, "local_steps": {"outer_optimizer": "average"}}
    results = run_workers(workers, wandering, config, variables=on_hosts(*hosts))
    weights, names, residuals = zip(*results, strict=True)
    assert len(names[0]) >= 6
    assert len({name.partition("every")[2] for name in names[0]}) >= 3
    assert (names[0][-1].startswith("uncompressed"), set(residuals)) == (True, {0})
    total = sum(pull_of(rank, step) for rank in range(workers) for step in range(WANDERING_STEPS))
    toy.assert_match(weights, -total / workers, 1e-9)


class NormedSGD(torch.optim.SGD):
    """It keeps a statistic in its group."""

    def step(self, closure):
        loss, (group,) = closure(), self.param_groups
        group["squares"] = group.get("squares", 1) + sum(float(each.grad.square().sum()) for each in group["params"])
        torch._foreach_div_([each.grad for each in group["params"]], group["squares"])
        super().step()
        return loss


def there_and_back(optimizer):
    script_link(SLOWER, FAST)
    heard = Heard()
    return toy.train("trainer", TUNED, optimizer=optimizer, epochs=4), heard.names


@pytest.mark.parametrize("optimizer", [torch.optim.NAdam, NormedSGD])
def test_the_optimizers_are_equal_again_after_local_steps(optimizer):
    weights, names = zip(*run_workers(3, there_and_back, optimizer), strict=True)
    toy.assert_identical(weights)
    assert ["every" in name for name in names[0]] == [True, False]


def overflowing_before_the_change():
    hand_back = StreamingDiLoCo.hand_back

    def overflow_first(route):
        route.parameters["net.0.weight"].data[0] /= 1 - toy.rank()
        hand_back(route)

    StreamingDiLoCo.hand_back = overflow_first
    return there_and_back(toy.sgd)[0]


def test_one_workers_overflow_does_not_get_into_the_mean():
    weights = run_workers(2, overflowing_before_the_change)
    toy.assert_identical(weights)
    assert weights[0]["0.weight"].isfinite().all()


def resumed(folder, config, rate, stop=None, resume=False):
    script_link(rate)
    tuner.Watch.is_due = lambda _: False
    module, trainer = toy.Module(), toy.trainer(config, max_steps=stop or 18)
    trainer.fit(module, DataLoader(toy.data(), 2), ckpt_path=folder / "saved.ckpt" if resume else None)
    if stop:
        trainer.save_checkpoint(folder / "saved.ckpt")
    return toy.weights(module), trainer.strategy._engine.replica.in_force


@pytest.mark.parametrize("rate", [SLOW, SLOWER])
def test_a_checkpoint_keeps_the_choice(rate, tmp_path):
    run = partial(run_workers, 2, resumed, tmp_path, strategy="all_reduce")  # A pinned compressor would take no other.
    whole, in_force = run(TUNED, rate)[0]
    run(TUNED, rate, stop=9)
    assert torch.load(tmp_path / "saved.ckpt", weights_only=True)["optimizer_states"][0]["distrain"]["tuned"]
    for config in (TUNED, in_force):
        toy.assert_identical([whole, run(config, FAST, resume=True)[0][0]])
    _, own = run(TUNED | {"compressor": "topk"}, FAST, resume=True)[0]
    assert (own.compressor, own.sync_frequency) == ({"name": "topk"}, in_force.sync_frequency)


def losing_workers(rates, deaths):
    script_link(*rates)
    tuner.Watch.is_due = lambda watch: deaths is not None or watch._due == tuner.CONFIRM_SECONDS + watch._look.seconds
    heard, fate = Heard(), mortal.Fate(deaths or {1: ("forward", 9)})
    fate.arm()

    def loss(model, batch):
        fate.reach("forward")
        return toy.loss_of(model, batch)

    _, net = train("plain", TUNED | {"min_workers": 1}, loss=loss, epochs=6)
    return toy.weights(net), heard.names


def test_it_chooses_again_when_a_worker_is_lost_for_good():
    (_, names), lost = outcomes(2, losing_workers, [SLOW], None)
    assert (names, lost) == (["8 bits", "uncompressed"], None)


@pytest.mark.parametrize(
    "death",
    [("the scripted link", 1), ("auto_tune's choice", 2), ("local steps' period", 1), ("local steps' period", 5)],
)
def test_a_death_while_it_measures_or_changes_is_survived(death):
    lost, *survivors = outcomes(3, losing_workers, [SLOWER, FAST], {0: death})
    assert lost is None
    toy.assert_identical([weights for weights, _ in survivors])


def replaced(front_end, folder, rate):
    script_link(rate)
    settings = TUNED | {"num_workers": 3, "min_workers": 1}
    mortal.supervised(front_end, settings, folder, mortal.Fate({0: ("forward", 9)}, pace=0.3))


@pytest.mark.parametrize(("front_end", "rate"), [("trainer", SLOWER), ("fabric", SLOWER), ("fabric", SLOW)])
@pytest.mark.slow
def test_a_replacement_takes_up_the_choice(front_end, rate, tmp_path):
    run_alone(replaced, front_end, tmp_path, rate)
    toy.assert_identical(all_weights(tmp_path, 3))


def restricted(kind):
    script_link(CRAWLING)
    heard, net = Heard(), toy.network()
    first, rest = list(net.parameters())[:2], list(net.parameters())[2:]
    optimizer = torch.optim.LBFGS(first + rest, lr=0.1, max_iter=2) if kind == "lbfgs" else toy.sgd(first)
    model, optimizer, loader, _, _ = toy.set_up("plain", TUNED, net, optimizer, DataLoader(toy.data(), 1))
    second = model.setup_optimizer(toy.sgd(rest)) if kind == "two optimizers" else None
    for batch in loader:

        def closure(batch=batch):
            net.zero_grad()
            (loss := toy.loss_of(model, batch)).backward()
            return loss

        optimizer.step(closure)
        second.step() if second else None
    return heard.names


@pytest.mark.parametrize("kind", ["lbfgs", "two optimizers", "parameters left out"])
def test_it_passes_over_what_the_job_cannot_take(kind):
    assert run_workers(2, restricted, kind)[0] == ["uncompressed" if kind == "lbfgs" else "1 bit"]


def measured():
    heard, links, measure = Heard(), [], probe.measure_link
    tuning.measure_link = lambda *args: links.append(measure(*args)) or links[-1]
    state = torch.get_rng_state()
    loader = DataLoader(toy.data(), 2, generator=torch.Generator())
    train("coordinator", TUNED, loader, loss=lambda *args: time.sleep(0.3) or toy.loss_of(*args), epochs=1)
    return heard.names, links, torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_with_the_real_probe_all_agree_and_no_random_number_is_drawn():
    names, links, untouched = zip(*run_workers(2, measured), strict=True)
    assert (names[0], untouched) == (["uncompressed"], (True, True))
    assert links[0] == links[1]
    assert run_alone(measured)[0] == ["uncompressed"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sync_strategy": "asynchronous"}, "cannot change its settings in mid-run"),
        ({"gradient_compression": False, "sync_frequency": 1}, "nothing to choose"),
        ({"auto_tune": "maybe"}, "true or false"),
    ],
)
def test_what_cannot_take_effect_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        DistributedConfig(**TUNED | config)


def without_an_optimizer():
    toy.loss_of(toy.DistributedDataParallel(toy.network(), TUNED), toy.data()[:]).backward()


def test_it_needs_an_optimizer():
    assert "auto_tune cannot take effect" in messages(1, without_an_optimizer)[0]


def tail_share():
    net = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()))
    trainer.training_step(net(torch.ones(512)).sum())
    return trainer._engine.observer.situation().tail_share


def test_backward_hides_neither_the_last_of_four_buckets_nor_half_of_the_third():
    assert run_alone(tail_share) == 1.5 / 4


def test_a_codecs_bytes_are_those_of_its_payloads():
    tensors = [torch.randn(shape) for shape in [(300, 100), (300, 100), (40, 40), (7,)]]
    codecs = Codecs(tensors, torch.device("cpu"))
    for choice in LADDER:
        payloads = [build_compressor(choice).encode(each) if each.numel() >= 1024 else each for each in tensors]
        assert codecs.built_in(choice).payload_bytes == sum(payload.nbytes for payload in payloads)


@pytest.mark.parametrize(
    ("pattern", "is_hierarchical", "workers", "hosts", "copies"),
    [("ring", False, 8, 8, 1.75), ("ring", True, 4, 2, 1), ("shards", False, 4, 2, 2), ("gather", False, 8, 8, 7)],
)
def test_the_models_bytes(pattern, is_hierarchical, workers, hosts, copies):
    setting = Setting(Codec("", None, pattern, 1.0, 0, 0), is_hierarchical=is_hierarchical)
    assert setting.link_bytes(workers, hosts) == copies


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.floats(1e5, 1e10), st.floats(1, 100), st.floats(0.01, 10), st.integers(2, 1024))
def test_a_faster_link_never_gets_a_harsher_setting_and_a_choice_is_stable(rate, factor, seconds, workers):
    codecs = [Codec(f"{bits} bits", DEFAULT, "shards", 1e6 * bits, 0.004, 0.001) for bits in (32, 16, 8, 4, 2, 1)]
    ladder, workload = costs.ladder(Setting(codecs[0]), codecs, codecs[4]), Workload(seconds, seconds / 2, 0.25, 0.001)
    slow, fast = (Cluster(workers, workers, each) for each in (rate, rate * factor))
    on_slow, on_fast = (costs.gentlest(ladder, workload, cluster) for cluster in (slow, fast))
    if on_slow.cost_seconds(workload, slow) <= costs.allowance(on_slow, workload, slow):
        assert ladder.index(on_fast) <= ladder.index(on_slow)
    assert tuner.reconsider(on_slow, ladder, workload, slow) == on_slow


@pytest.mark.parametrize(("workers", "period", "kept"), [(8, 10, 1.0), (8, 27, 0.9), (2, 10, 1.0)])
def test_the_model_of_quality_gives_the_measured_figures(workers, period, kept):
    assert steps_needed(workers, period, bits=2) == pytest.approx(workers ** (1 - kept), rel=0.03)


def test_many_workers_wait_for_the_link_where_few_take_longer_periods():
    """A compressed exchange takes 12 steps' time, so the longest period always has the shortest step."""
    codec, workload = Codec("2 bits", DEFAULT, "ring", 1.0, 0, 0, bits=2), Workload(1.0, 0.0, 1.0, 0.0)
    ladder, periods = costs.ladder(Setting(codec), [codec], codec), []
    for workers in (2, 64):
        cluster = Cluster(workers, workers, Setting(codec).link_bytes(workers, workers) / 12)
        periods.append(costs.gentlest(ladder, workload, cluster).period)
        assert min(ladder, key=lambda each: each.added_seconds(workload, cluster)).period == 128
    assert periods == [64, 16]


def test_delay_is_named_and_makes_the_period_longer():
    codec, workload = Codec("2 bits", DEFAULT, "shards", 4e5, 0.04, 0, bits=2), Workload(0.1, 0.05, 0.3, 0.0)
    ladder, near, far = costs.ladder(Setting(codec), [codec], codec), Cluster(2, 2, 1e7), Cluster(2, 2, 1e7, 0.025)
    chosen = [costs.gentlest(ladder, workload, cluster) for cluster in (near, far)]
    assert [(each.period, each.overlap) for each in chosen] == [(4, 1), (32, 1)]
    assert "round trip" not in tuner.explain(chosen[0], ladder, workload, near)
    assert "A round trip takes 50 ms" in tuner.explain(chosen[1], ladder, workload, far)
