import dataclasses
import math
import pickle
import re

import pytest
from hydra import compose, initialize
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_distrain
from lightning_distrain import DistrainFabricStrategy, DistrainStrategy, DistributedConfig
from lightning_distrain.compression import COMPRESSORS
from lightning_distrain.config import compressor_for, resolve_config
from lightning_distrain.config.presets import PRESETS
from lightning_distrain.hydra_calls import VERSION_BASE

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
FIELDS = [field.name for field in dataclasses.fields(DistributedConfig)]
COUNTS = ["num_workers", "batch_size_per_worker", "gradient_accumulation_steps", "sync_frequency"]
POSITIVE = ["max_grad_norm", "compression_threshold", "lr_scaling"]


def test_the_public_names():
    assert lightning_distrain.__all__ == [
        "Compressor",
        "DistrainEnvironment",
        "DistrainFabricStrategy",
        "DistrainStrategy",
        "DistributedConfig",
        "DistributedDataParallel",
        "DistributedTrainer",
        "ParallelExecutor",
        "ProfilingReport",
        "TrainingMetrics",
        "export_checkpoint",
        "with_distrain",
    ]


@pytest.mark.parametrize(
    ("name", "given_value", "value"),
    [
        ("sync_strategy", "AllReduce", "all_reduce"),
        ("sync_strategy", "all-reduce", "all_reduce"),
        ("lr_scaling", "SquareRoot", "sqrt"),
        ("lr_scaling", "Linear", "linear"),
        ("lr_scaling", None, "none"),
        ("lr_scaling", "2.5", 2.5),
        ("backend", " NCCL ", "gpu"),
        ("compression_threshold", "1e-3", 0.001),
        ("warmup_steps", "1e3", 1000),
        ("warmup_steps", 0, 0),
        ("gradient_compression", "Yes", True),
        ("find_unused_parameters", "off", False),
        ("device_ids", "0, 2", (0, 2)),
        ("device_ids", [1, 0], (1, 0)),
    ],
)
def test_usual_spellings(name, given_value, value):
    assert getattr(DistributedConfig(**{name: given_value}), name) == value


@pytest.mark.parametrize("name", COUNTS + POSITIVE)
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "nan", "many", True, [1]])
def test_bad_numbers_name_the_field(name, value):
    with pytest.raises(ValueError, match=name):
        DistributedConfig(**{name: value})


@pytest.mark.parametrize(
    ("given_settings", "message"),
    [
        ({"num_worker": 2}, "Did you mean 'num_workers'"),
        ({"lr_scaling": "lineer"}, "Did you mean 'linear'"),
        ({"backend": "glou"}, "Did you mean 'gloo'"),
        ({"compressor": "quantiz"}, "Did you mean 'quantize'"),
        ({"compressor": {"name": "quantize", "bit": 4}}, "Did you mean 'bits'"),
        ({"compressor": {"name": "quantize", "bits": 3}}, "bits must be one of"),
        ({"compressor": {"name": "TopK", "density": 0.1, "count": 5}}, "a density or a count, not both"),
        ({"compressor": {"name": "random-k", "density": 5}}, "density must be at most 1"),
        ({"compressor": {"name": "powersgd", "rank": 0}}, "rank must be a whole number"),
        ({"compression_schedule": {"start": 5}}, "compression is off"),
        ({"compression_schedule": {"strat": 5}}, "Did you mean 'start'"),
        ({"compression_schedule": {"ramp": -1}, "compressor": "topk"}, "ramp must be a whole number"),
        ({"compression_schedule": {"ramp": 5}, "compressor": "half"}, "fp16 has no gentler setting"),
        ({"compressor": "threshold"}, "threshold must be a finite number"),
        ({"compressor": {"_target_": "builtins.dict"}}, "does not give a Compressor"),
        ({"timeouts": {"colective": 3}}, "Did you mean 'collective'"),
        ({"timeouts": {"startup": 0}}, "timeouts.startup"),
        ({"warmup_steps": -1}, "warmup_steps"),
        ({"warmup_steps": 1.5}, "whole number"),
        ({"num_workers": 10**6}, "at most 4096"),
        ({"device_ids": [0, 0]}, "none twice"),
        ({"device_ids": 2}, "must be a list"),
        ({"sync_strategy": "hierarchic"}, "Did you mean 'hierarchical'"),
        ({"local_steps": {"outer_lr": 2}}, "outer_lr=2.0 cannot take effect: there are no local steps"),
        ({"sync_frequency": 4, "local_steps": {"max_staleness": 9}}, "only sync_strategy=asynchronous"),
        ({"sync_frequency": 4, "local_steps": {"outer_momentum": 1}}, "from 0 to below 1"),
        ({"sync_frequency": 4, "local_steps": {"outer_optimizer": "isotropy"}}, "Did you mean 'isotropic'"),
        ({"sync_frequency": 4, "local_steps": {"outer_optimizer": "average", "outer_lr": 2}}, "has no settings"),
        ({"sync_frequency": 4, "local_steps": {"outer_optimizer": "Nesterov"}}, "it is the plain average"),
        ({"sync_frequency": 4, "local_steps": {"fragments": 5}}, "sync_frequency of 5 or more"),
        ({"sync_frequency": 4, "local_steps": {"fragments": 2, "overlap": 3}}, "sync_frequency of 6 or more"),
        ({"sync_frequency": 4, "local_steps": {"fragment": 2}}, "Did you mean 'fragments'"),
        ({"sync_strategy": "async", "local_steps": {"start": 2}}, "no steps in common"),
        ({"sync_strategy": "async", "sync_frequency": 4, "local_steps": {"fragments": 2}}, "no steps in common"),
        ({"compression_threshold": 0.1, "gradient_compression": False}, "gradient_compression is false"),
        ({"compressor": "quantize", "gradient_compression": False}, "gradient_compression is false"),
        ({"num_workers": 65, "min_workers": 2}, "for up to 64 workers"),
        ({"compression_threshold": 0.1, "compressor": "quantize"}, "Remove one"),
    ],
)
@pytest.mark.parametrize("owner", [DistributedConfig, DistrainStrategy, DistrainFabricStrategy])
def test_mistakes_get_a_clear_message(owner, given_settings, message):
    with pytest.raises(ValueError, match=message):
        owner(**given_settings)


@pytest.mark.parametrize(
    ("given_settings", "compressor"),
    [
        ({}, "None"),
        ({"gradient_compression": False}, "None"),
        ({"gradient_compression": True}, "quantize(bits=2)"),
        ({"compressor": {"name": "Quantise", "bits": "4"}}, "quantize(bits=4)"),
        ({"compression_threshold": 0.5}, "threshold(threshold=0.5)"),
        ({"compression_threshold": 0.5, "compressor": "Threshold"}, "threshold(threshold=0.5)"),
    ],
)
def test_the_choice_of_compressor(given_settings, compressor):
    assert repr(compressor_for(DistributedConfig(**given_settings))) == compressor


@pytest.mark.parametrize("strategy", [DistrainStrategy, DistrainFabricStrategy])
def test_keywords_win_over_the_config(strategy):
    config = strategy(DistributedConfig(warmup_steps=5, max_grad_norm=1), warmup_steps=7).config
    assert (config.warmup_steps, config.max_grad_norm) == (7, 1.0)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
values = (
    scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.sampled_from(["name", "bits", "startup"]), scalars)
)


@seeded
@given(st.dictionaries(st.sampled_from(FIELDS), values, max_size=2))
def test_any_input_is_refused_clearly_or_is_stable(given_settings):
    try:
        config = DistributedConfig(**given_settings)
    except ValueError as error:
        message = str(error)
    else:
        assert dataclasses.replace(config) == config == pickle.loads(pickle.dumps(config))
        assert resolve_config(dataclasses.asdict(config)) == config
        return
    assert any(name in message for name in given_settings)


def test_a_users_hydra_app_can_set_every_field():
    overrides = {
        "num_workers": "3",
        "backend": "CPU",
        "sync_strategy": "AllReduce",
        "batch_size_per_worker": "4",
        "sync_frequency": "8",
        "lr_scaling": "1.5",
        "gradient_compression": "yes",
        "compression_threshold": "1e-3",
        "max_grad_norm": "2",
        "warmup_steps": "10",
        "device_ids": "[0,1,2]",
        "gradient_accumulation_steps": "2",
        "find_unused_parameters": "false",
        "compressor": "threshold",
        "shared_memory": "off",
        "min_workers": "2",
    }
    groups = {"compression_schedule": {"ramp": 9}, "local_steps": {"outer_lr": 0.7}, "timeouts": {"collective": 5}}
    groups["recovery"] = {"max_restarts": 7, "resume_folder": "saved"}
    groups["telemetry"] = {"log_every": 3}
    assert {*overrides, *groups, "auto_tune", "parallelism", "model_parallel"} == set(FIELDS)
    arguments = [f"distributed.{name}={value}" for name, value in overrides.items()]
    arguments += ["distributed.compression_schedule.ramp=9", "distributed.timeouts.collective=5"]
    arguments += ["distributed.local_steps.outer_lr=7e-1", "distributed.telemetry.log_every=3"]
    arguments += ["distributed.recovery.max_restarts=7", "distributed.recovery.resume_folder=saved"]
    with initialize(**VERSION_BASE):
        defaults = compose(overrides=["+distributed=distrain"])
        cfg = compose(overrides=["+distributed=distrain", *arguments])
        tuned = compose(overrides=["+distributed=distrain", "distributed.auto_tune=Yes"])
        plan = "distributed.model_parallel.plan={blocks.*.up:colwise}"
        split = compose(overrides=["+distributed=distrain", "distributed.parallelism=Tensor", plan])
    assert DistributedConfig(**split.distributed).model_parallel.plan == {"blocks.*.up": "colwise"}
    assert DistributedConfig(**tuned.distributed).auto_tune is True
    assert DistributedConfig(**defaults.distributed) == DistributedConfig()
    assert DistrainStrategy(cfg.distributed).config == DistributedConfig(**overrides, **groups)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_every_compressor_is_in_the_hydra_group(name):
    required = ["distributed.compressor.threshold=1"] * (name == "threshold")
    choice = [f"+distributed/compressor={name}", "distributed.compressor.min_elements=7", *required]
    with initialize(**VERSION_BASE):
        cfg = compose(overrides=["+distributed=distrain", *choice])
    compressor = compressor_for(resolve_config(cfg.distributed))
    assert (compressor.name, compressor.min_elements) == (name, 7)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_sets_its_fields_and_gives_way_to_overrides(name):
    overrides = ["+distributed=distrain", f"+distributed/preset={name}", "distributed.sync_frequency=12"]
    with initialize(**VERSION_BASE):
        cfg = compose(overrides=overrides)
    assert resolve_config(cfg.distributed) == resolve_config(PRESETS[name], sync_frequency=12)


@pytest.mark.parametrize(
    ("name", "hint"), [("resume_folder", "recovery={'resume_folder': ...}"), ("devices", "num_workers")]
)
def test_a_misplaced_setting_is_shown_its_place(name, hint):
    with pytest.raises(ValueError, match=re.escape(f"Write {hint}")):
        DistributedConfig(**{name: 1})
