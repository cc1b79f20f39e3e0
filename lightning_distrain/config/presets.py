"""Named combinations of settings for common situations."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "slow_network": {"gradient_compression": True, "sync_frequency": 10, "local_steps": {"fragments": 2, "overlap": 2}},
    "several_hosts": {"sync_strategy": "hierarchical", "gradient_compression": True},
    "uneven_machines": {"sync_strategy": "asynchronous", "sync_frequency": 4, "local_steps": {"overlap": 1}},
}
