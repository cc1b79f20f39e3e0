"""Each private name of another library that we use is listed, and is there."""

import ast
import re

import lightning as L
import pytest
import torch
import toy
from harness import ROOT

from lightning_distrain import DistrainFabricStrategy
from lightning_distrain.frontends.lightning.patches.required import IN_FABRIC, IN_TRAINER, check_lightning, has

ELSEWHERE = {
    "accelerate:Accelerator": "_custom_objects",
    "accelerate.state:AcceleratorState": "_shared_state",
    "accelerate.state:GradientState": "_add_dataloader _remove_dataloader _set_sync_gradients",
    "accelerate.state:PartialState": "_shared_state",
    "datasets:IterableDataset": "_distributed _ex_iterable",
    "subprocess": "_args_from_interpreter_flags",
    "torch": "_C _foreach_add_ _foreach_copy_ _foreach_mul _foreach_mul_ _foreach_norm _lazy_clone _utils",
    "torch:Tensor": "_backward_hooks _base _post_accumulate_grad_hooks _values _version",
    "torch:UntypedStorage": "_cdata",
    "torch._C": (
        "_current_graph_task_id _disabled_torch_function_impl _distributed_c10d _is_cow_tensor _storage_Use_Count"
    ),
    "torch._C._distributed_c10d": "_register_process_group _unregister_all_process_groups",
    "torch._utils": "_flatten_dense_tensors _unflatten_dense_tensors",
    "torch.autograd": "_profiler_enabled",
    "torch.autograd:Variable": "_execution_engine",
    "torch.distributed:ProcessGroup": "_device_types _get_backend bound_device_id",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.distributed_c10d": "_abort_process_group _get_default_store _world",
    "torch.distributed.distributed_c10d:_world": (
        "group_count pg_backend_config pg_group_ranks pg_map pg_names pg_to_tag tags_to_pg"
    ),
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": "init",
    "torch.distributed.pipelining._IR:torch.ops.pippy": "_pipe_split",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.parallel:DistributedDataParallel": "_pre_forward",
    "torch.optim:Optimizer": "_optimizer_step_pre_hooks",
    "torch.utils.data:DataLoader": "_iterator",
    "torchdata.stateful_dataloader:StatefulDataLoader": "_initial_iter_for_state_dict",
    "torch.nn:Module": "_buffers _forward_hooks _forward_pre_hooks _modules _non_persistent_buffers_set _parameters",
    "torch.nn:MultiheadAttention": "_reset_parameters",
    "torch.utils._pytree": "tree_flatten tree_leaves tree_map_only tree_unflatten",
    "torchmetrics:Metric": "_sync_dist",
}
# Documented, in spite of the underscore; or tested by what they do, below.
NOT_LISTED = {
    "_asdict",
    "_exit",
    "_fields",
    "_getframe",
    "_replace",
    "_target_",
    "_metadata",
    "_opt_called",
    "_input_metadata",
    "_total_train_tokens",
}
NOT_LISTED |= {"_is_fsdp_managed_module", "_is_hf_initialized", "_n_gpu", "_saved_self", "_saved_other"}


def entries(tables):
    return [(root + owner, name) for root, table in tables.items() for owner in table for name in table[owner].split()]


LIGHTNINGS = entries({"lightning.fabric.": IN_FABRIC, "lightning.pytorch.": IN_TRAINER})


@pytest.mark.parametrize(("owner", "name"), LIGHTNINGS + entries({"": ELSEWHERE}))
def test_it_is_there(owner, name):
    assert has(owner, name)
    assert not has(owner, "no_such_name") or "torch.ops" in owner


def test_a_scheduler_takes_opt_called_for_a_step(recwarn):
    optimizer = toy.sgd(toy.network().parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer._opt_called = True
    scheduler.step()
    assert not recwarn


def test_all_that_the_source_uses_are_listed():
    ours, used = set(), set()
    for path in (ROOT / "lightning_distrain").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case (
                    ast.FunctionDef(name)
                    | ast.AsyncFunctionDef(name)
                    | ast.ClassDef(name)
                    | ast.Name(name, ast.Store())
                ):
                    ours.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    ours.add(name)
                case ast.Call(ast.Name("patch"), [_, _, ast.Constant(name), _]):
                    assert name in {listed for _, listed in LIGHTNINGS}, f"{path} patches {name}"
                case ast.Attribute(_, name) | ast.Constant(str(name)) | ast.alias(name):
                    used.add(name)
    private = {name for name in used - ours if re.fullmatch(r"_[^\W_]\w*", name) and "_distrain_" not in name}
    listed = {name for _, name in LIGHTNINGS + entries({"": ELSEWHERE})}
    assert private - listed - NOT_LISTED == {"_elements"}  # A suffix of our own settings.


@pytest.fixture
def checked_again():
    check_lightning.cache_clear()
    yield
    check_lightning.cache_clear()


def test_a_trainer_that_lacks_one_is_refused_before_workers_start(monkeypatch, checked_again):
    trainer = toy.trainer(devices=2)
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), "_broadcast_sigterm_tensor")
    with pytest.raises(ValueError, match=rf"Lightning {L.__version__} lacks \S+EpochLoop._broadcast_sigterm_tensor,"):
        trainer.fit(toy.Module(), toy.DataLoader(toy.data()))


def test_so_is_a_fabric(monkeypatch, checked_again):
    monkeypatch.delattr("lightning.fabric.utilities.distributed._sync_ddp")
    with pytest.raises(ValueError, match=r"lacks lightning\.fabric\.utilities\.distributed\._sync_ddp,"):
        DistrainFabricStrategy()
