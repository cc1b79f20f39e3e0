"""A Hydra app that builds its Trainer from the config, and never imports this package."""

import os
import sys
from pathlib import Path

import hydra
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Tanh(), torch.nn.Dropout(0))
        self.net.append(torch.nn.Linear(48, 2)).double()

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        if self.global_rank == 1 and self.global_step == 2 and (fatal := Path("fatal")).exists():
            fatal.unlink()
            os._exit(1)
        return self.loss(batch)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@hydra.main(version_base="1.3", config_path="template_configs", config_name="train.yaml")
def main(cfg):
    given = torch.load(cfg.given)
    model, loader = Net(), DataLoader(TensorDataset(*given["data"]), 2)
    model.net.load_state_dict(given["weights"])
    callbacks = [hydra.utils.instantiate(cfg.checkpoint)]
    assert cfg.is_sweep or "lightning_distrain" not in sys.modules
    trainer = hydra.utils.instantiate(cfg.trainer, callbacks=callbacks, logger=[hydra.utils.instantiate(cfg.logger)])
    trainer.fit(model, loader)
    [tested] = trainer.test(model, loader, ckpt_path=trainer.checkpoint_callback.best_model_path)
    torch.save([model.net.state_dict(), tested["test_loss"]], f"{cfg.output_dir}/result{trainer.global_rank}.pt")


main()
