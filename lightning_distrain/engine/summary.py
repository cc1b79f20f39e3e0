"""Checks at the start of training that every option takes effect, and describes the resulting setup."""

from lightning_distrain.averaging.plan import is_compressed
from lightning_distrain.config import (
    DistributedConfig,
    compressor_for,
    leaves_compression,
    leaves_frequency,
    rate_multiplier,
    takes_local_steps,
)
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.log import log
from lightning_distrain.replica.replica import Replica


def options_of_a_step(config: DistributedConfig) -> str:
    """Name the options in use that act only in an optimizer's step."""
    in_use = {
        "lr_scaling": config.lr_scaling != "none",
        "warmup_steps": config.warmup_steps > 0,
        "max_grad_norm": config.max_grad_norm is not None,
        "gradient_accumulation_steps": (config.gradient_accumulation_steps or 1) > 1,
        "gradient_compression": compressor_for(config) is not None,
        "sync_frequency": (config.sync_frequency or 1) > 1,
        "auto_tune": config.auto_tune,
        "sync_strategy=asynchronous": config.sync_strategy == "asynchronous",
    }
    return ", ".join(name for name, used in in_use.items() if used)


def check_nccl_carries(groups: list[GradientGroup]) -> None:
    """Raise if a trained parameter is on the CPU. NCCL's own error would be taken for a lost worker."""
    for name, parameter in (entry for group in groups for entry in group.parameters.items()):
        if parameter.requires_grad and parameter.is_cpu:
            raise ConfigurationError(
                f"The parameter {name} is on the CPU, so NCCL cannot average it. "
                "Move it to this worker's GPU, or use backend='mixed'.",
                on_all_workers=True,
            )


def check_options_apply(
    config: DistributedConfig, groups: list[GradientGroup], loader_batch_sizes: list[int | None]
) -> None:
    options = options_of_a_step(config)
    *owned, spare = groups
    if options and not owned:
        raise ConfigurationError(
            f"{options} cannot take effect: no optimizer was set up before the first backward pass. "
            "Pass it to fabric.setup(), or to setup_optimizer() in a plain loop.",
            on_all_workers=True,
        )
    left_out = [name for name, parameter in spare.parameters.items() if parameter.requires_grad]
    if options and left_out and spare.averager.comm.job.placement.rank == 0:
        log.warning(
            f"{len(left_out)} trainable parameter(s), first {left_out[0]}, are in no optimizer that was set up. "
            + (
                "Under local steps, nothing keeps them equal if another optimizer steps them."
                if takes_local_steps(config)
                else f"Their gradients are averaged, but without {options}."
            )
        )
    if config.batch_size_per_worker is not None and not loader_batch_sizes:
        raise ConfigurationError(
            "batch_size_per_worker cannot take effect: no loader was set up before the first backward pass. "
            "Pass it to fabric.setup_dataloaders(), or to setup_dataloader() in a plain loop.",
            on_all_workers=True,
        )


def describe(replica: Replica, data: TrainingData) -> str:
    config, comm, updates = replica.in_force, replica.comm, list(replica.optimizer_steps.values())
    batch_sizes, accumulation = data.loader_batch_sizes, data.accumulation
    shards = next((reader.shards for reader in data.readers.values()), None)
    sizes_by_worker = () if shards is None else shards.sizes
    workers, hosts = comm.world_size, comm.job.placement.num_hosts
    lines = {"workers": f"{workers} on {hosts} host{'s' * (hosts > 1)} ({comm.device.type}, {comm.transport_name})"}

    place, unit = comm.place, "worker" if comm.layout.batch_sharers == 1 else "replica"
    if comm.mesh is not None:
        lines["parallelism"] = f"{place.replicas} replica{'s' * (place.replicas > 1)}, "
        lines["parallelism"] += f"{comm.layout.kind} over {place.parts} worker{'s' * (place.parts > 1)}"

    readers = place.data_size
    factors = f"{readers} {unit}{'s' * (readers > 1)}" + f" x {accumulation} micro-batches" * (accumulation > 1)
    if batch_sizes and (size := batch_sizes[0]):
        lines["global batch"] = f"{size * readers * accumulation} = {size} samples x {factors}"
        if sizes_by_worker and not getattr(shards, "is_whole", False) and sizes_by_worker != (size,) * readers:
            terms = " + ".join(map(str, sizes_by_worker[:8])) + " + ..." * (len(sizes_by_worker) > 8)
            lines["global batch"] = f"{sum(sizes_by_worker) * accumulation} = ({terms}) samples"
            lines["global batch"] += f" x {accumulation} micro-batches" * (accumulation > 1)
    else:
        lines["global batch"] = f"one batch x {factors}"

    multiplier = rate_multiplier(config, data.plan.workers)
    rates = [rate for update in updates for rate in update.group.rates() if rate is not None]
    if distinct := list(dict.fromkeys(rates)):
        text = ", ".join(f"{rate * multiplier:.3g}" for rate in distinct[:4]) + ", ..." * (len(distinct) > 4)
        text += f" (the optimizer's x {multiplier:.3g})" * (multiplier != 1)
        lines["learning rate"] = text + f", warmed up over {config.warmup_steps} updates" * (config.warmup_steps > 0)
    if config.max_grad_norm is not None:
        lines["clipping"] = f"to norm {config.max_grad_norm:g}"

    if config.min_workers is not None:
        lines["recovery"] = f"goes on with {config.min_workers} or more workers"
    lines |= _synchronisation(replica, place.replicas, hosts)

    compressor = updates[0].group.averager.compressor if updates else None
    lines["compression"] = "off" if compressor is None else f"{compressor!r} with error feedback"
    if compressor is not None:
        tensors = [tensor for update in updates for tensor in update.group.parameters.values()]
        covered = sum(tensor.numel() for tensor in tensors if is_compressed(tensor, compressor))
        lines["compression"] += f", on {covered / max(1, sum(tensor.numel() for tensor in tensors)):.0%} of the entries"
    schedule = config.compression_schedule
    lines["compression"] += f", after {schedule.start} updates" * (schedule.start > 0)
    lines["compression"] += f", ramped in over {schedule.ramp} updates" * (schedule.ramp > 0)
    if compressor is not None and workers == 1:
        lines["compression"] += " (one worker sends nothing, so it saves nothing)"
    if config.auto_tune:
        free = ["compression"] * leaves_compression(config) + ["sync_frequency"] * leaves_frequency(config)
        lines["auto_tune"] = f"chooses {' and '.join(free)} from measurements"
    elif updates and updates[0].tuned is not None:
        lines["auto_tune"] = "goes on with its earlier choice"
    return "\n".join(["distrain", *(f"  {name:<14}{text}" for name, text in lines.items())])


def _synchronisation(replica: Replica, workers: int, hosts: int) -> dict[str, str]:
    lines, config, settings = {}, replica.in_force, replica.in_force.local_steps
    if config.sync_strategy != "all_reduce":
        lines["exchange"] = config.sync_strategy
    if config.sync_strategy == "hierarchical" and hosts == 1:
        lines["exchange"] += " (one host sends nothing to another, so it saves nothing)"
    if config.sync_strategy == "asynchronous":
        lines["exchange"] += f", at most {config.local_steps.staleness_limit(workers)} pushes stale"
    if replica.local is not None and takes_local_steps(config):
        rules = dict.fromkeys(str(policy.rule) for policy in replica.local.policies.values())
        text = f"{config.sync_frequency or 1} for each exchange, {' or '.join(rules)}"
        text += f", in {settings.fragments} fragments" * (settings.fragments > 1)
        text += f", merged {settings.overlap} step(s) later" * (settings.overlap > 0)
        lines["local steps"] = text + f", after {settings.start} updates" * (settings.start > 0)
    return lines
