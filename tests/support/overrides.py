"""Applies the overrides that a report recommends."""

from hydra import compose, initialize

from lightning_distrain.config import resolve_config
from lightning_distrain.hydra_calls import VERSION_BASE


def overridden(*overrides):
    with initialize(**VERSION_BASE):
        return resolve_config(compose(overrides=["+distributed=distrain", *overrides]).distributed)
