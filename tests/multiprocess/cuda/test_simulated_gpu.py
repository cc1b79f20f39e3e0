"""The simulated GPU computes rightly, counts rightly, and catches the mistakes that it is there to catch."""

import io
import threading
import time

import pytest
import simulated_gpu
import torch
import torch.distributed as dist
import toy
from harness import outcomes, run_alone, run_workers
from torch import nn

pytestmark = pytest.mark.simulated_gpu


def ones(**options):
    return torch.ones(4, device="cuda", **options)


def connect():
    torch.cuda.set_device(toy.rank())
    dist.init_process_group("nccl", device_id=torch.device("cuda", toy.rank()))


def train_on(device):
    net, threads = toy.network().to(device), set()
    net[0].weight.register_post_accumulate_grad_hook(lambda _: threads.add(threading.current_thread()))
    batches = [[part.to(device) for part in batch] for batch in toy.combined(toy.data(), 8)]
    torch.save(toy.one_process(batches, net, torch.optim.AdamW, clip=0.3), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    weights = {name: each.cpu() for name, each in saved.items()}
    return weights, str(saved["0.bias"].device), threading.main_thread() in threads


def test_training_gives_the_cpus_answer_with_backward_in_the_devices_thread():
    weights, device, ran_in_main_thread = run_alone(train_on, "cuda:3")
    toy.assert_match([weights], toy.one_process(toy.combined(toy.data(), 8), optimizer=torch.optim.AdamW, clip=0.3))
    assert (device, ran_in_main_thread) == ("cuda:3", False)


def test_the_test_process_has_no_simulated_gpu():
    assert run_alone(simulated_gpu.is_installed)
    assert not simulated_gpu.is_installed()


def draws():
    torch.manual_seed(5)
    cpu_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(gpu_state)
    return first.equal(second), first.equal(torch.rand(4, device="cuda")), cpu_state.equal(torch.get_rng_state())


def test_a_device_has_a_generator_of_its_own():
    assert run_alone(draws) == (False, True, True)


def each_collective():
    connect()
    own = torch.arange(2.0, device="cuda") + 10 * toy.rank()
    total, first, swapped, gathered, part = own.clone(), own.clone(), own.clone(), own.repeat(2), own[:1].clone()
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    dist.all_to_all_single(swapped, own)
    dist.all_gather_single(gathered, own)
    dist.reduce_scatter_single(part, own)
    dist.recv(own, 0) if toy.rank() else dist.send(total, 1)
    dist.barrier()
    return [each.tolist() for each in (total, first, swapped, gathered, part, own)]


def test_the_collectives():
    assert run_workers(2, each_collective) == [
        [[10, 12], [0, 1], [0, 10], [0, 1, 10, 11], [10], [0, 1]],
        [[10, 12], [0, 1], [1, 11], [0, 1, 10, 11], [12], [10, 12]],
    ]


def use_before_the_wait():
    dist.all_reduce(tensor := ones(), async_op=True)
    tensor.add_(1)


def free_before_the_wait():
    work = dist.all_gather([ones(), ones()], ones(), async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    work.wait()


def forbidden_host_wait():
    torch.cuda.set_sync_debug_mode("error")
    float(ones().sum())


def different_collectives():
    dist.all_reduce(tensor := ones()[: 1 + toy.rank()])
    tensor.cpu()


def stray_allocation():
    torch.ones(1, device="cuda:5")
    dist.all_reduce(ones())


MISTAKES = {
    "two devices": (lambda: ones() + torch.ones(4), "on the same device"),
    "numpy": (lambda: ones().numpy(), "can't convert cuda"),
    "the CPU's generator": (lambda: ones().normal_(generator=torch.Generator()), "device type for generator"),
    "a CPU tensor for NCCL": (lambda: dist.all_reduce(torch.ones(4)), "device type cpu"),
    "int16 for NCCL": (lambda: dist.all_reduce(ones(dtype=torch.int16)), "does not take a tensor of torch.int16"),
    "gaps for NCCL": (lambda: dist.all_reduce(ones()[::2]), "with strides (2,)"),
    "use before the wait": (use_before_the_wait, "its stream has not waited"),
    "free before the wait": (free_before_the_wait, "freed before the stream waited"),
    "forbidden host wait": (forbidden_host_wait, "synchronizing CUDA operation"),
    "different collectives": (different_collectives, "in different collectives"),
    "stray allocation": (stray_allocation, "on several GPUs"),
}


def make_mistake(name):
    connect()
    control = dist.new_group(backend="gloo")
    mistake, _ = MISTAKES[name]
    try:
        mistake()
    except Exception as error:
        return str(error)
    finally:
        dist.barrier(control)
    return "not caught"


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught(name):
    for message in run_workers(2, make_mistake, name):
        assert MISTAKES[name][1] in message


def lose_the_peer():
    connect()
    if toy.rank():
        return None
    work = dist.all_reduce(tensor := ones(), async_op=True)
    time.sleep(0.5)
    has_hung = not work.is_completed()
    dist.group.WORLD.abort()
    work.wait()
    return has_hung, bool((tensor > 1e30).all())


def test_a_collective_with_a_lost_peer_hangs_until_an_abort_and_leaves_garbage():
    assert outcomes(2, lose_the_peer)[0] == (True, True)


def count_kernels():
    tensor, pinned = ones(), torch.empty(4, pin_memory=True)
    with simulated_gpu.counting() as counts:
        tensor.view(2, 2).t().mul_(2)
        torch._foreach_add_([tensor, torch.empty_like(tensor)], 1)
        simulated_gpu.launch("own kernel", reads=[tensor], writes=[tensor])
        simulated_gpu.on_host(tensor).add_(1)
        tensor.add_(torch.ones(4).pin_memory().to("cuda", non_blocking=True))
        pinned.copy_(tensor, non_blocking=True)
    torch.cuda.synchronize()
    assert simulated_gpu.on_host(tensor).data_ptr() == tensor.data_ptr()
    assert (pinned.is_pinned(), torch.ones(4).is_pinned(), pinned.tolist()) == (True, False, [5] * 4)
    return counts


def test_kernels_and_non_blocking_copies_count_as_launches_and_views_do_not():
    counts = run_alone(count_kernels)
    assert [each.name for each in counts.launches] == ["mul_", "_foreach_add_", "own kernel", "copy_", "add_", "copy_"]
    assert counts.host_waits == []


def download():
    tensor = ones()
    early = tensor.to("cpu", non_blocking=True)
    between = torch.cuda.current_stream().record_event()
    late = tensor.add_(1).to("cpu", non_blocking=True)
    arrived = []
    for wait in (bool, between.synchronize, torch.cuda.synchronize):
        wait()
        arrived.append((early.tolist() == [1] * 4, late.tolist() == [2] * 4))
    there_and_back = tensor.add_(1).to("cpu", non_blocking=True).to("cuda", non_blocking=True)
    return arrived, there_and_back.tolist()


def test_a_non_blocking_copy_to_the_host_arrives_only_after_a_wait():
    assert run_alone(download) == ([(False, False), (True, False), (True, True)], [3] * 4)


def count_waits():
    tensor, record = ones(), torch.cuda.current_stream().record_event
    with simulated_gpu.counting() as counts:
        tensor[0].item(), tensor.cpu(), torch.ones(4).cuda(), tensor[tensor > 0]
        record().synchronize()
        polled = record()
        while not polled.query():
            pass
        polled.synchronize()  # It is known to be complete.
        record().query()  # One look is no wait.
        torch.cuda.synchronize()
    return counts.host_waits


def test_host_waits_are_counted_with_their_places():
    waits = run_alone(count_waits)
    reads = ["_local_scalar_dense", "copy to the CPU", "copy to the GPU", "index by a mask"]
    assert [each.name for each in waits] == [*reads, "Event.synchronize", "Event.query", "Stream.synchronize"]
    assert {each.place for each in waits} == {"cuda/test_simulated_gpu.py:count_waits"}


def count_collectives():
    connect()
    first, second = ones(), ones(dtype=torch.float64)
    with simulated_gpu.counting() as counts:
        dist.all_reduce(first)
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.broadcast(second, 0)
    torch.cuda.synchronize()
    return counts


def test_collectives_are_counted_and_so_are_the_default_streams_waits_for_them():
    for counts in run_workers(2, count_collectives):
        assert [(each.name, each.bytes) for each in counts.collectives] == [("all_reduce", 16), ("broadcast", 32)]
        assert (counts.bytes, [each.name for each in counts.awaited], counts.host_waits) == (48, ["all_reduce"], [])


def poll_a_collective():
    connect()
    with simulated_gpu.counting() as counts:
        work = dist.all_reduce(ones(), async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
    return [each.name for each in counts.host_waits]


def test_polling_a_collective_is_one_host_wait():
    assert run_workers(2, poll_a_collective) == [["Work.is_completed"]] * 2


def over_gloo():
    torch.cuda.set_device(toy.rank())
    dist.init_process_group("gloo")
    dist.all_reduce(tensor := ones())
    with pytest.raises(simulated_gpu.Violation, match="does not take GPU tensors"):
        dist.send(tensor, 1 - toy.rank())
    return tensor.tolist()


def test_gloo_takes_gpu_tensors_only_in_collectives():
    assert run_workers(2, over_gloo) == [[2] * 4] * 2


def test_without_a_compiler_or_on_another_torch_it_says_why(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert simulated_gpu.why_unavailable() == "the simulated GPU needs g++"
    monkeypatch.setattr(torch, "__version__", "2.14.0+cpu")
    assert "and this is 2.14.0+cpu" in simulated_gpu.why_unavailable()


def normalise(layer, rows, device="cpu"):
    """The outputs, the gradients and the running statistics."""
    generator = torch.Generator().manual_seed(0)
    inputs, slopes, parameters = torch.randn(3, 7, 3, 5, generator=generator, dtype=torch.float64).to(device)
    layer, inputs = layer.to(device, torch.float64), inputs[rows].requires_grad_()
    nn.utils.vector_to_parameters(parameters.flatten(), layer.parameters())
    (outputs := layer(inputs)).backward(slopes[rows])
    parts = outputs, inputs.grad, layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var
    return [each.detach().cpu() for each in parts]


def normalise_together():
    connect()
    return normalise(nn.SyncBatchNorm(3), [slice(2), slice(2, 7)][toy.rank()], "cuda")


def test_sync_batch_norm_equals_batch_norm_on_the_combined_batch():
    outputs, input_grads, weight_grads, bias_grads, means, variances = zip(
        *run_workers(2, normalise_together), strict=True
    )
    found = [torch.cat(outputs), torch.cat(input_grads), sum(weight_grads), sum(bias_grads), means[1], variances[1]]
    torch.testing.assert_close(found, normalise(nn.BatchNorm1d(3), slice(7)), rtol=1e-10, atol=1e-10)
