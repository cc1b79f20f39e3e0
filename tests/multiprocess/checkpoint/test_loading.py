"""A checkpoint chooses no code, is named if it is damaged, and loads whichever blocks are compiled."""

import http.server
import os
import threading
from functools import partial

import pytest
import torch
import toy
from harness import messages, run_workers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from toy import data, rank

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)


def compiled(blocks):
    net = toy.network()
    net = nn.Sequential(nn.Sequential(*net[:2]), net[3])
    if "inner" in blocks:
        net[0][0] = torch.compile(net[0][0], backend="eager")
    if "outer" in blocks:
        net[0] = torch.compile(net[0], backend="eager")
    return net


def epoch(front_end, path, resume=None, settings=None, blocks=()):
    """The second, if it resumes."""
    net, loader = compiled(blocks), DataLoader(data(), 2)
    if front_end == "trainer":
        trainer = toy.trainer(settings, max_epochs=1 + bool(resume))
        trainer.fit(toy.Module(net), loader, ckpt_path=resume)
        trainer.save_checkpoint(path)
    else:
        launched = toy.fabric(settings)
        model, optimizer = launched.setup(net, toy.sgd(net.parameters()))
        if resume:
            launched.load(resume, {"model": model, "optimizer": optimizer})
        for batch in launched.setup_dataloaders(loader):
            optimizer.zero_grad()
            launched.backward(toy.loss_of(model, batch))
            optimizer.step()
        launched.save(path, {"model": model, "optimizer": optimizer})
    return [each.detach() for each in net.parameters()]


@each_front_end
@pytest.mark.parametrize(("saved", "loaded"), [(["inner"], []), ([], ["outer"]), (["outer"], ["inner"])])
def test_other_blocks_may_be_compiled_after_a_resume(front_end, saved, loaded, tmp_path):
    run_workers(2, epoch, front_end, tmp_path / "a.ckpt", blocks=saved)
    results = run_workers(2, epoch, front_end, tmp_path / "b.ckpt", tmp_path / "a.ckpt", blocks=loaded)
    toy.assert_match(results, list(toy.one_process(toy.combined(data(), 4)).values()))


@each_front_end
@pytest.mark.parametrize("key", ["compressor", "tuned"])
def test_a_checkpoint_cannot_name_a_function(front_end, key, tmp_path):
    settings = {"gradient_compression": True} if key == "compressor" else {"auto_tune": True}
    run_workers(2, epoch, front_end, path := tmp_path / "a.ckpt", settings=settings)
    saved, entry = torch.load(path), {"name": str(tmp_path / "made"), "_target_": "os.makedirs"}
    ours = (saved["optimizer_states"][0] if front_end == "trainer" else saved["optimizer"])["distrain"]
    ours[key] = entry if key == "compressor" else {"compressor": entry, "gradient_compression": True}
    torch.save(saved, path)
    assert all(
        "only your own config may name code" in each for each in messages(2, epoch, front_end, "b.ckpt", path, settings)
    )
    assert not (tmp_path / "made").exists()


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


def resume_from_url(front_end, url):
    torch.hub.set_dir(f"hub{rank()}")
    return epoch(front_end, "b.ckpt", url)


@each_front_end
def test_a_checkpoint_at_a_url_is_not_unpickled(front_end, tmp_path):
    torch.save({"state_dict": MakesFolder(tmp_path / "made")}, tmp_path / "a.ckpt")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        told = messages(2, resume_from_url, front_end, f"http://127.0.0.1:{server.server_port}/a.ckpt")
        server.shutdown()
    assert all("Weights only load failed" in each for each in told)
    assert not (tmp_path / "made").exists()


@each_front_end
def test_a_checkpoint_that_is_cut_short_or_altered_is_named(front_end, tmp_path):
    run_workers(2, epoch, front_end, path := tmp_path / "a.ckpt")
    whole = path.read_bytes()
    flipped = whole[: len(whole) // 2] + bytes(80) + whole[len(whole) // 2 + 80 :]
    for content in (flipped, whole[:0], whole[:3], whole[:1000], whole[: len(whole) // 2], whole[:-10], b"some text"):
        path.write_bytes(content)
        assert all(f"{path} is damaged" in each for each in messages(2, epoch, front_end, "b.ckpt", path))


class Monitored(toy.Module):
    def __init__(self, loggers):
        super().__init__()
        self.logging_ranks = loggers

    def on_train_epoch_end(self):
        if rank() in self.logging_ranks:
            self.log("score", float([[5, 4, 2, 3, 6], [1, 2, 3, 4, 5]][rank()][self.current_epoch]))


def best_checkpoints(loggers):
    keep = ModelCheckpoint("kept", "{epoch}-{score:.0f}", monitor="score", save_top_k=2)
    toy.trainer(max_epochs=5, enable_checkpointing=True, callbacks=[keep]).fit(
        Monitored(loggers), DataLoader(data(4), 2)
    )
    return os.path.basename(keep.best_model_path), float(keep.best_model_score), sorted(os.listdir("kept"))


@pytest.mark.parametrize("loggers", [(0, 1), (0,)])
def test_all_agree_on_the_best_checkpoint_of_a_value_that_is_not_synchronised(loggers):
    best = "epoch=2-score=2.ckpt"
    assert run_workers(2, best_checkpoints, loggers) == [(best, 2, [best, "epoch=3-score=3.ckpt"])] * 2


def with_a_loose_metric(front_end, computing_ranks):
    metric, means = MeanMetric(), []

    def loss(model, batch, _):
        metric.update(batch[0].float())
        if rank() in computing_ranks:
            means.append(float(metric.compute()))
        return toy.loss_of(model, batch)

    toy.train_with(front_end, loss, partial(DataLoader, data(), 2), epochs=1)
    return means[-1]


@each_front_end
def test_a_metric_outside_the_module_is_checked_like_one_inside(front_end):
    expected = float(data().tensors[0].mean())
    assert run_workers(2, with_a_loose_metric, front_end, (0, 1)) == pytest.approx([expected] * 2, abs=1e-6)
    for message in messages(2, with_a_loose_metric, front_end, (0,)):
        assert "worker 0 is in the synchronisation of the metric 'MeanMetric'" in message
