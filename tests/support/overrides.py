"""Applies the overrides that a report recommends."""

from hydra import compose, initialize

from lightning_distrain.config import resolve_config


def overridden(*overrides):
    with initialize(version_base="1.3"):
        return resolve_config(compose(overrides=["+distributed=distrain", *overrides]).distributed)
