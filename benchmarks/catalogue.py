"""The methods that are compared, and which of them each part measures unless it is told otherwise."""

from typing import Any


def _compressor(name: str, **settings: object) -> dict[str, Any]:
    return {"compressor": {"name": name, **settings}}


_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "distrain": ("distrain, uncompressed", {}),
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
SETTINGS = {method: settings for method, (_, settings) in _OURS.items()}
NAMES = {
    "no_communication": "No communication",
    "ddp": "Stock DDP",
    "fp16": "torch's fp16 hook",
    "powersgd": "torch's PowerSGD hook, rank 4",
    **{method: name for method, (name, _) in _OURS.items()},
    "trainer_ddp": "Trainer: stock DDP",
    "trainer_distrain": "Trainer: distrain, uncompressed",
    "trainer_distrain_compressed": "Trainer: distrain, the default",
}

SPEED = [
    *("no_communication", "ddp", "fp16", "powersgd", "distrain", "distrain_compressed", "powersgd_4"),
    *("trainer_ddp", "trainer_distrain", "trainer_distrain_compressed"),
]
QUALITY = {
    "vision": ["no_communication", "ddp", "distrain_compressed"],
    "text": ["no_communication", "ddp", "powersgd", "distrain_compressed", "lowrank_quantize", "powersgd_4"],
}
SURVEY = ["fp16", "half_fp16", "quantize_4", "quantize_1", "topk", "randomk", "threshold"]
"""Also on the text job, with one seed."""
TRAFFIC = ["ddp", "distrain_compressed", "topk", "powersgd_4"]
CODECS = [method for method in _OURS if method not in ("distrain", "threshold")]
SIZE = ["no_communication", "ddp", "distrain", "distrain_compressed"]
