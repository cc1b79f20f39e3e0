"""The Hydra configs of ``distrain-train``. Installed as ``lightning_distrain.conf``."""
