"""Given to ``python -c``, which like a notebook has no file that a worker could run again."""

import lightning as L
import pytest
import torch
import toy
from torch.utils.data import DataLoader

torch.set_num_threads(2)
torch.randn(600, 600).exp().sum()  # A notebook has usually used its thread pool before it forks.
expected = toy.one_process(toy.combined(toy.data(), 4))


class Module(toy.Module):
    def forward(self, batch):
        return self.net(batch[0])

    def validation_step(self, batch):
        torch.set_num_threads(2)
        torch.randn(600, 600).exp().sum()
        self.log("val_loss", toy.loss_of(self.net, batch), sync_dist=True)

    test_step = validation_step


module, everything = Module(), toy.data(23).tensors
trainer = L.Trainer(strategy="distrain", devices=2, max_epochs=2, **toy.QUIET | {"enable_checkpointing": True})
trainer.fit(module, DataLoader(toy.data(), 2), DataLoader(toy.data(23), 2))
toy.assert_match([toy.weights(module)], expected)
loss = pytest.approx(toy.loss_of(module.net, everything).item())
assert (trainer.global_step, trainer.callback_metrics["val_loss"].item()) == (12, loss)
assert trainer.test(module, DataLoader(toy.data(23), 2), ckpt_path="best", verbose=False) == [{"val_loss": loss}]
torch.testing.assert_close(torch.cat(trainer.predict(module, DataLoader(toy.data(23), 5))), module(everything))


def train(fabric):
    net = toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(toy.data(), 2))
    for batch in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        fabric.backward(toy.loss_of(model, batch))
        optimizer.step()
    return toy.weights(net)


fabric = L.Fabric(strategy="distrain", accelerator="cpu", devices=2)
with pytest.raises(RuntimeError, match=r"(?s)Worker 1 failed.*ZeroDivisionError"):
    fabric.launch(lambda fabric: (1 / (1 - fabric.global_rank), fabric.barrier()))
with pytest.raises(ValueError, match="need a function"):
    fabric.launch()
toy.assert_match([fabric.launch(train)], expected)
assert not torch.distributed.is_initialized()
print("the notebook is done")
