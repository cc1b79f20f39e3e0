"""The loader behind a training pass, with what Accelerate's loaders offer: epochs, skipping and the last batch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from lightning_distrain.data.epoch import Epoch
from lightning_distrain.data.loader import batch_size_of_loader, is_indexed, length_of, with_sampler
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.plain.loader import WorkerLoader


class SeededSampler:
    """Shuffles as Accelerate's ``SeedableRandomSampler`` does, but only ``set_epoch`` moves it to another order."""

    def __init__(self, sampler: RandomSampler, seed: int) -> None:
        self.data_source, self.replacement, self.num_samples = sampler.data_source, sampler.replacement, len(sampler)
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(RandomSampler(self.data_source, self.replacement, self.num_samples, generator))


class TrainingLoader(WorkerLoader):
    def __init__(self, loader: Any, engine: Engine, order_seed: int | None) -> None:
        """Wrap ``loader``. With ``order_seed``, a shuffle gives the order that Accelerate's seedable sampler would."""
        sampler = getattr(loader, "sampler", None)
        # Another sampler, such as one that groups by length, may have chosen which samples share a batch.
        by_batch = is_indexed(loader) and type(sampler) not in (RandomSampler, SequentialSampler)
        if order_seed is not None and type(sampler) is RandomSampler and batch_size_of_loader(loader):
            loader = with_sampler(loader, SeededSampler(sampler, order_seed))
        super().__init__(loader, engine, shard=True, heed_set_epoch=False, by_batch=by_batch)
        self.skipped = 0
        """The number of steps that the next pass skips, unless it starts from a saved place."""
        self.is_extra = False
        """Whether the latest batch is a lost worker's, for the step that is under way."""
        self._skippable: tuple[int, dict[str, Any]] | None = None

    @property
    def next_epoch(self) -> int:
        return self._next_number

    @next_epoch.setter
    def next_epoch(self, number: int) -> None:
        self._next_number = number

    @property
    def saved_epoch(self) -> int | None:
        """The epoch of the loaded place from which the next pass starts, if there is one."""
        return None if self._saved is None else int(self._saved["epoch"])

    @property
    def current(self) -> tuple[int, Epoch]:
        """The latest pass and its number."""
        assert self._running is not None
        return self._running

    def is_at_end(self) -> bool:
        """Return whether the latest batch ends the pass. With a stream, every worker must call it."""
        if self._engine.comm.job.is_detached:
            return True
        epoch = self.current[1]
        return not epoch.has_more(lookahead=True) and not (epoch.catch_up is not None and epoch.catch_up.padding)

    def load_as_accelerate_does(self, saved: dict[str, Any], is_stateful: bool) -> None:
        """Load a ``state_dict``. Unless ``is_stateful``, its place counts only if the next pass skips up to it."""
        if is_stateful:
            self.load_state_dict(saved)
            return
        if saved["between_epochs"] or not saved["workers"]:
            self._next_number = saved["epoch"]
            return
        position = saved["workers"][0]["position"]
        self._next_number, self._skippable = saved["epoch"] + (position == length_of(self)), (position, saved)

    def _is_about_to_train(self) -> bool:
        return True

    def _begin_epoch(self, is_training: bool) -> tuple[int, Epoch]:
        skippable, self._skippable = self._skippable, None
        if skippable is not None and (self.skipped, self._next_number) == (skippable[0], skippable[1]["epoch"]):
            self._saved = self._saved or skippable[1]
        saved, skipped, self.skipped = self.saved_epoch, self.skipped, 0
        if callable(set_epoch := getattr(self._loader.dataset, "set_epoch", None)):
            set_epoch(self._next_number if saved is None else saved)
        number, epoch = super()._begin_epoch(is_training)
        if skipped and saved is None:
            (epoch.skip if self._reader.stream is None else partial(self._read_past, epoch))(skipped)
        return number, epoch

    def _read_past(self, epoch: Epoch, steps: int) -> None:
        """Skip steps of a stream that the workers share. ``Epoch.skip`` would take it for one that is not split."""
        stream = self._reader.stream
        assert stream is not None
        for epoch.position in range(1, steps + 1):
            if epoch.cursor.has_batch():
                epoch.cursor.take()
            (stream.recent or {}).clear()

    def _has_more(self, epoch: Epoch, trained: bool) -> bool:
        return epoch.has_more()

    def _goes_on(self, epoch: Epoch, trained: bool, is_training: bool) -> bool:
        goes_on, self.is_extra = super()._goes_on(epoch, trained, is_training), epoch.is_catching_up
        return goes_on
