"""A user's Ray Train script, for a cluster that is running: three workers train with Ray's environment plugin."""

import os
from pathlib import Path

import ray.train
from ray.train.torch import TorchTrainer


def train(config):
    import pytest
    import torch
    import toy
    from ray.train.lightning import RayLightningEnvironment, RayTrainReportCallback
    from torch.utils.data import DataLoader

    with pytest.raises(ValueError, match="min_workers cannot work under Ray Train"):
        toy.trainer({"min_workers": 1}, plugins=[RayLightningEnvironment()])
    options = {"plugins": [RayLightningEnvironment()], "callbacks": [RayTrainReportCallback()]}
    trainer = toy.trainer(max_epochs=2, num_nodes=2, **options)
    trainer.fit(module := toy.Module(), DataLoader(toy.data(), 2))
    results = [toy.weights(module), toy.train("fabric"), toy.train("plain")]
    torch.save(results, Path(config["folder"]) / f"weights{trainer.global_rank}.pt")


result = TorchTrainer(
    train,
    train_loop_config={"folder": os.getcwd()},
    scaling_config=ray.train.ScalingConfig(num_workers=3),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
).fit()
print("The checkpoint has", os.listdir(result.checkpoint.path))
