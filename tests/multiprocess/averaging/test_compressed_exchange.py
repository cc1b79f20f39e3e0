"""Every compressor with the other features, on a model of several buckets and awkward tensors."""

import copy
from functools import partial

import pytest
import torch
import toy
from compressor_cases import seeded
from exchanges import Tensors, draw, each_choice, set_up, take_step
from harness import on_hosts, outcomes, run_hosts, run_workers
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from lightning_distrain.averaging.pieces import deal


def awkward_gradients(step, rank):
    """Unused on one worker, all zero, and tiny."""
    gradients = draw(step, rank)
    if step == 2 and rank == 1:
        gradients[6] = None
    return [None if each is None else each * {0: 0, 3: 1e-35}.get(step, 1) for each in gradients]


def as_on_nccl(replica):
    replica.reducer.starts_before_header = True
    link = replica.link
    if hasattr(link, "between"):
        link._thread, link = None, link.between
    link._in_lockstep, link.second = True, link.first


def applied_and_unsent(choice, strategy, in_lockstep):
    net, model, optimizer = set_up({"compressor": choice, "sync_strategy": strategy})
    if in_lockstep:
        as_on_nccl(model._engine.replica)
    for step in range(6):
        forward = partial(model, awkward_gradients(step, toy.rank()))
        if step == 4:
            take_step(model, optimizer, forward, forward)
        elif step == 5:
            # Each parameter's hook fires twice, the second time after its bucket has left.
            inner = partial(checkpoint, lambda one, f=forward: f() * one, use_reentrant=True)
            one = torch.ones((), requires_grad=True)
            take_step(model, optimizer, lambda inner=inner, one=one, f=forward: inner(one) + inner(one) + 0 * f())
        else:
            take_step(model, optimizer, forward)
    return toy.weights(net), model.training_state()["optimizers"][0]["distrain"].get("workers")


@each_choice
@pytest.mark.parametrize(
    ("strategy", "hosts", "transport", "in_lockstep"),
    [
        ("all_reduce", [2], "gloo", False),
        ("all_reduce", [4], "memory", False),
        ("all_reduce", [3], "gloo", False),
        ("all_reduce", [3], "gloo", True),
        ("parameter_server", [2], "memory", False),
        ("parameter_server", [3], "gloo", True),
        ("hierarchical", [2, 2, 2], "memory", False),
        ("hierarchical", [1, 2], "gloo", True),
    ],
    ids=str,
)
@pytest.mark.slow_grid(3)
def test_what_was_applied_and_what_is_unsent_add_up_to_the_gradients(choice, strategy, hosts, transport, in_lockstep):
    workers = sum(hosts)
    results = run_hosts(hosts, applied_and_unsent, choice, strategy, in_lockstep, transport=transport)
    toy.assert_identical([weights for weights, _ in results])
    weights, states = results[0]
    assert states[0]["residuals"]["tensors.0"].any()
    for index, (name, applied) in enumerate(weights.items()):
        terms = [(step, awkward_gradients(step, rank)[index]) for step in range(6) for rank in range(workers)]
        total = sum(term * (2 if step >= 4 else 1) for step, term in terms if term is not None)
        unsent = sum(state["residuals"].get(name, 0) * state["residual_share"] for state in states)
        torch.testing.assert_close(unsent / workers - applied, total / workers)


def with_mishaps(settings):
    """The weights of a plain run, of one with steps that must leave no trace, and of one that is resumed."""
    results = []
    for mishap in (None, "not finite", "resume"):
        net, model, optimizer = set_up(settings)
        for step in range(6):
            if mishap == "not finite" and step in (1, 4):
                poisoned = draw(9)
                poisoned[6][150, 3] = 0 if toy.rank() != 1 else torch.nan if step == 1 else torch.inf
                take_step(model, optimizer, partial(model, poisoned))
            if mishap == "resume" and step in (2, 4):
                state = model.training_state()
                if toy.rank() == 0:
                    torch.save(state, f"{step}.pt")
                model.executor.barrier()
                weights = copy.deepcopy(net.state_dict())
                net, model, optimizer = set_up(settings)
                net.load_state_dict(weights)
                model.load_training_state(torch.load(f"{step}.pt", weights_only=True))
            take_step(model, optimizer, partial(model, draw(step)))
        results.append(toy.weights(net))
    return results


@each_choice
@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server", "hierarchical"])
@pytest.mark.slow_grid
def test_a_skipped_step_and_a_resume_inside_a_ramp_leave_no_trace(choice, strategy):
    schedule = {} if choice == "bf16" else {"start": 1, "ramp": 2}
    settings = {"compressor": choice, "compression_schedule": schedule, "sync_strategy": strategy}
    results = run_hosts([2, 1] if strategy == "hierarchical" else [3], with_mishaps, settings)
    toy.assert_identical([weights for runs in results for weights in runs])


def retry_a_pass(settings, failing_ranks):
    net, model, optimizer = set_up(settings, Tensors([(64, 64)] * 4))
    gradients = [draw(0)[0][:, :64]] * 4
    for step in range(4):
        if step == 2 and toy.rank() in failing_ranks:
            hook = net.tensors[0].register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                take_step(model, optimizer, partial(model, gradients))
            hook.remove()
        take_step(model, optimizer, partial(model, gradients))
    assert model._engine.replica.link.first.in_flight == model._engine.replica.link.second.in_flight == 0
    return toy.weights(net)


@pytest.mark.parametrize("choice", [None, "quantize", "topk", "powersgd"])
@pytest.mark.parametrize("transport", ["memory", "gloo"])
def test_a_pass_that_raises_can_be_repeated_only_if_it_did_so_everywhere(choice, transport):
    run = partial(outcomes, 3, retry_a_pass, {"compressor": choice}, transport=transport)
    toy.assert_identical(run([]) + run([0, 1, 2]))
    assert all("A backward pass raised on worker 1" in each.message for each in run([1]))


@pytest.mark.parametrize("choice", [None, "quantize", "powersgd"])
@pytest.mark.parametrize("strategy", ["parameter_server", "hierarchical"])
def test_a_pass_that_raised_everywhere_is_repeated_under_every_strategy(choice, strategy):
    settings = {"compressor": choice, "sync_strategy": strategy}
    runs = [outcomes(3, retry_a_pass, settings, failing, variables=on_hosts(2, 1)) for failing in ([], [0, 1, 2])]
    toy.assert_identical(runs[0] + runs[1])


def bytes_of_a_step(settings):
    _, model, optimizer = set_up(settings, Tensors([(1024, 1024)] * 4, torch.float32), largest_piece=1 << 20)
    for _ in range(2):
        before = model.executor.traffic.bytes_sent
        take_step(model, optimizer, partial(model, [1.0] * 4))
    return model.executor.traffic.bytes_sent - before


@pytest.mark.parametrize("workers", [2, 5])
def test_the_defaults_traffic_is_a_fifteenth_of_a_rings_on_any_number_of_workers(workers):
    ring = 16 * 1024**2 * 2 * (workers - 1) / workers
    for sent in run_workers(workers, bytes_of_a_step, {"gradient_compression": True}):
        assert ring / 17 < sent < ring / 14


def allocated_by_a_step(settings):
    """Beyond the gradients themselves, as a share of the model's size."""
    _, model, optimizer = set_up(settings, Tensors([(1024, 1024)] * 2, torch.float32))
    gradients = [torch.randn(1024, 1024)] * 2
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(gradients)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            loss.backward()
            optimizer.step()
    return sum(max(0, event.self_cpu_memory_usage) for event in recorded.events()) / (8 * 1024**2) - 1


@pytest.mark.parametrize(
    ("choice", "workers", "transport"),
    [("quantize", 2, "memory"), ("quantize", 3, "gloo"), ("fp16", 2, None), ("powersgd", 2, None)],
)
def test_a_step_allocates_nothing_of_a_tensors_size(choice, workers, transport):
    for share in run_workers(workers, allocated_by_a_step, {"compressor": choice}, transport=transport):
        assert 0 <= share < 0.1


@seeded
@given(st.lists(st.lists(st.integers(1, 300), max_size=2), min_size=1, max_size=6), st.integers(3, 40))
def test_every_entry_has_one_owner(shapes, owners):
    counts = {str(index): torch.zeros(shape) for index, shape in enumerate(shapes)}
    shards = deal(counts, owners)
    for piece in (piece for shard in shards for piece in shard):
        piece.of(counts[piece.name]).add_(1)
    assert len(shards) == owners
    assert all((each == 1).all() for each in counts.values())


class Summed(Tensors):
    """Autograd gives all three parameters parts of one gradient's memory."""

    def forward(self, gradient):
        whole, first, second = (each.view(-1) for each in self.tensors)
        return ((whole + torch.cat([first, second])) * gradient).sum()


def steps_on_one_gradient(shares_memory):
    shapes = [(128, 64), (64, 64), (64, 64)]
    net, model, optimizer = set_up({"gradient_compression": True}, (Summed if shares_memory else Tensors)(shapes))
    for step in range(3):
        generator = torch.Generator().manual_seed(10 * step + toy.rank())
        gradient = torch.randn(128, 64, generator=generator, dtype=torch.float64)
        take_step(
            model, optimizer, partial(model, gradient.view(-1) if shares_memory else [gradient, *gradient.chunk(2)])
        )
    return toy.weights(net)


@pytest.mark.parametrize("workers", [3, 2])
def test_gradients_that_share_memory_get_the_means_of_separate_ones(workers):
    expected = run_workers(workers, steps_on_one_gradient, False)[0]
    toy.assert_match(run_workers(workers, steps_on_one_gradient, True), expected, 0)
