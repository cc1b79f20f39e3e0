"""The methods that are compared, and which of them each part measures unless it is told otherwise."""

from typing import Any

from lightning_distrain.config.presets import PRESETS


def _compressor(name: str, **settings: object) -> dict[str, Any]:
    return {"compressor": {"name": name, **settings}}


def _every_ten(**local_steps: object) -> dict[str, Any]:
    return {"gradient_compression": True, "sync_frequency": 10, "local_steps": local_steps}


_COMPRESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "distrain_compressed": ("quantize, 2 bits (the default)", {"gradient_compression": True}),
    "quantize_1": ("quantize, 1 bit", _compressor("quantize", bits=1)),
    "lowrank_quantize": ("lowrank_quantize", _compressor("lowrank_quantize")),
    "quantize_4": ("quantize, 4 bits", _compressor("quantize", bits=4)),
    "quantize_8": ("quantize, 8 bits", _compressor("quantize", bits=8)),
    "half_fp16": ("fp16", _compressor("fp16")),
    "half_bf16": ("bf16", _compressor("bf16")),
    "topk": ("topk, 5%", _compressor("topk", density=0.05)),
    "randomk": ("randomk, 10%", _compressor("randomk", density=0.1)),
    "threshold": ("threshold, 0.001", _compressor("threshold", threshold=1e-3)),
    "powersgd_4": ("powersgd, rank 4", _compressor("powersgd", rank=4)),
}
_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "distrain": ("distrain, uncompressed", {}),
    **_COMPRESSORS,
    "hierarchical": ("hierarchical", {"sync_strategy": "hierarchical"}),
    "several_hosts": ("hierarchical, compressed (several_hosts)", PRESETS["several_hosts"]),
    "parameter_server": ("parameter_server", {"sync_strategy": "parameter_server"}),
    "local_10": ("Every 10 steps, compressed", _every_ten()),
    "local_10_average": ("Every 10 steps, compressed, plain average", _every_ten(outer_optimizer="average")),
    "local_31": ("Every 31 steps, compressed", _every_ten() | {"sync_frequency": 31}),
    "slow_network": ("Every 10 steps, compressed, streamed (slow_network)", PRESETS["slow_network"]),
    "auto_tune": ("auto_tune", {"auto_tune": True}),
    "asynchronous": ("asynchronous", {"sync_strategy": "asynchronous"}),
    "uneven_machines": ("asynchronous, every 4 steps (uneven_machines)", PRESETS["uneven_machines"]),
}
SETTINGS = {method: settings for method, (_, settings) in _OURS.items()}
NAMES = {
    "no_communication": "No communication",
    "ddp": "Stock DDP",
    "fp16": "torch's fp16 hook",
    "powersgd": "torch's PowerSGD hook, rank 4",
    "muon": "DDP with Muon",
    **{method: name for method, (name, _) in _OURS.items()},
    "trainer_ddp": "Trainer: stock DDP",
    "trainer_distrain": "Trainer: distrain, uncompressed",
    "trainer_distrain_compressed": "Trainer: distrain, the default",
}

PEERS = ["ddp", "fp16", "powersgd"]
SPEED = [
    *("no_communication", "ddp", "fp16", "powersgd", "distrain", "distrain_compressed", "powersgd_4"),
    *("trainer_ddp", "trainer_distrain", "trainer_distrain_compressed"),
]
QUALITY = {
    "vision": ["no_communication", "ddp", "distrain_compressed", "local_10"],
    "text": [
        *("no_communication", "ddp", "powersgd", "distrain_compressed", "lowrank_quantize", "powersgd_4"),
        *("local_10", "slow_network"),
    ],
}
SURVEY = [
    *("fp16", "half_fp16", "half_bf16", "quantize_8", "quantize_4", "quantize_1", "topk", "randomk", "threshold"),
    "local_10_average",
]
"""Also on the text job, with one seed."""
TRAFFIC = ["ddp", "distrain_compressed", "topk", "powersgd_4", "parameter_server"]
HOSTS = ["ddp", "distrain", "hierarchical", "distrain_compressed", "several_hosts"]
STREAMING = ["no_communication", "distrain_compressed", "local_10_average", "local_10", "slow_network"]
UNEVEN = ["distrain", "uneven_machines"]
CODECS = [method for method in _COMPRESSORS if method != "threshold"]
SIZE = ["no_communication", "ddp", "distrain", "distrain_compressed"]
