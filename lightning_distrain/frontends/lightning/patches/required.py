"""What we use of Lightning beyond its documented interface, and a check that the installed one has it all."""

from functools import cache
from importlib import import_module
from pkgutil import resolve_name

from lightning_distrain.errors import ConfigurationError

IN_FABRIC = {
    "fabric": "_do_nothing",
    "fabric:Fabric": "_requires_distributed_sampler _strategy",
    "strategies.strategy:Strategy": (
        "_accelerator _backward_sync_control _checkpoint_io _convert_stateful_objects_in_state _launcher _precision"
    ),
    "strategies.ddp:DDPStrategy": "_configure_launcher",
    "utilities.distributed": "_all_gather_ddp_if_available _sync_ddp",
    "utilities.distributed:_DatasetSamplerWrapper": "_sampler",
    "utilities.optimizer": "_optimizers_to_device",
    "wrappers:_FabricDataLoader": "_dataloader",
    "wrappers:_FabricModule": "_forward_module",
    "loggers:CSVLogger": "_experiment _root_dir _version",
    "loggers:TensorBoardLogger": "_experiment _root_dir _version",
}
IN_TRAINER = {
    "callbacks:BaseFinetuning": "filter_on_optimizer",
    "callbacks:LearningRateMonitor": "_extract_stats",
    "callbacks:ModelCheckpoint": (
        "_defer_save_until_validation _last_checkpoint_saved _last_global_step_saved _monitor_candidates "
        "_save_checkpoint _save_last_checkpoint _save_topk_checkpoint"
    ),
    "core.module:LightningModule": "_current_fx_name _device_mesh _on_before_batch_transfer",
    "core.optimizer": "_init_optimizers_and_lr_schedulers",
    "core.optimizer:LightningOptimizer": "_optimizer _to_lightning_optimizer",
    "loggers:CSVLogger": "_save_dir",
    "loops.evaluation_loop:_EvaluationLoop": (
        "_combined_loader _data_source _evaluation_step _is_sequential _logged_outputs "
        "_results _store_dataloader_outputs "
        "inference_mode num_dataloaders on_run_end reset run setup_data"
    ),
    "loops.fetchers:_PrefetchDataFetcher": "done prefetch_batches setup",
    "loops.fit_loop": "RestartStage",
    "loops.fit_loop:_FitLoop": (
        "_combined_loader _data_fetcher _data_source _last_train_dl_reload_epoch "
        "_load_combined_loader_states _restart_stage max_batches on_advance_end "
        "on_advance_start on_iteration_done on_run_end on_run_start on_save_checkpoint reset run setup_data"
    ),
    "loops.optimization.automatic:_AutomaticOptimization": "_training_step optim_progress run",
    "loops.optimization.manual:_ManualOptimization": "optim_step_progress run",
    "loops.prediction_loop:_PredictionLoop": "_combined_loader _data_source _predict_step on_run_end reset setup_data",
    "loops.training_epoch_loop:_TrainingEpochLoop": (
        "_batches_that_stepped _broadcast_sigterm_tensor _build_kwargs "
        "_get_monitor_value _num_ready_batches_reached _results "
        "_skip_next_val advance batch_progress on_advance_end on_run_start reset update_lr_schedulers"
    ),
    "overrides.distributed": "_IndexBatchSamplerWrapper",
    "overrides.distributed:_IndexBatchSamplerWrapper": "_batch_sampler seen_batch_indices",
    "plugins.precision:Precision": "_after_closure clip_grad_by_norm clip_grad_by_value post_backward",
    "strategies:ParallelStrategy": (
        "_accelerator _checkpoint_io _configure_launcher _launcher _layer_sync _lightning_optimizers _optimizers "
        "_precision_plugin process_dataloader"
    ),
    "trainer.call": "_call_callback_hooks _call_lightning_module_hook",
    "utilities:CombinedLoader": "_spec",
    "trainer:Trainer": (
        "_accelerator_connector _checkpoint_connector _data_connector _logger_connector _results _signal_connector"
    ),
    "trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "trainer.connectors.accelerator_connector:_AcceleratorConnector": "_parallel_devices use_distributed_sampler",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": (
        "_loaded_checkpoint _restore_modules_and_callbacks dump_checkpoint restore_callbacks restore_datamodule "
        "restore_model restore_training_state"
    ),
    "trainer.connectors.data_connector:_DataLoaderSource": "dataloader instance is_module name",
    "trainer.connectors.data_connector:_DataConnector": "_requires_distributed_sampler",
    "trainer.connectors.logger_connector:_LoggerConnector": (
        "_callback_metrics _progress_bar_metrics on_batch_start on_epoch_end"
    ),
    "trainer.connectors.logger_connector.result:_ResultCollection": "metrics update_metrics valid_items",
    "trainer.connectors.logger_connector.result:_ResultMetric": "_computed is_tensor meta",
    "trainer.connectors.signal_connector:_SignalConnector": (
        "_sigterm_notifier_fn _slurm_sigusr_handler_fn received_sigterm"
    ),
}


def has(owner_path: str, name: str) -> bool:
    """Return whether the owner has ``name``. One that a constructor mentions counts, so that no instance is needed."""
    try:
        owner = resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    constructors = [getattr(base.__init__, "__wrapped__", base.__init__) for base in getattr(owner, "__mro__", ())]
    codes = [each.__code__ for each in constructors if hasattr(each, "__code__")]
    return hasattr(owner, name) or any(name in code.co_names + code.co_consts for code in codes)


@cache
def check_lightning(package: str) -> None:
    """Raise if ``package`` (``lightning.fabric``, ``lightning.pytorch`` or ``pytorch_lightning``) lacks what we use."""
    table = IN_FABRIC if package == "lightning.fabric" else IN_TRAINER
    wanted = [(f"{package}.{owner}", name) for owner, names in table.items() for name in names.split()]
    if missing := [f"{owner.replace(':', '.')}.{name}" for owner, name in wanted if not has(owner, name)]:
        version = import_module(package.partition(".")[0]).__version__
        raise ConfigurationError(
            f"Lightning {version} lacks {', '.join(missing)}, which lightning_distrain needs. "
            "Install a Lightning from the range that lightning_distrain declares; `pip check` shows it.",
            on_all_workers=True,
        )
