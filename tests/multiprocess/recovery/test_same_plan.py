"""A job that loses workers ends with the model of one process on the same global batches, under the same schedule."""

import signal
import threading
from functools import partial

import planned
import pytest
import torch
import toy
from compressor_cases import seeded
from harness import Raised, messages, outcomes, run_alone, run_workers
from hypothesis import given
from hypothesis import strategies as st
from mortal import Fate
from planned import RUN, WORKERS
from torch.utils.data import DataLoader

from lightning_distrain.comm.signals import ADMIT, Signals
from lightning_distrain.data.ledger import Ledger
from lightning_distrain.launch.current_job import current_job

SETTINGS = {"min_workers": 1, "recovery": {"replacement_timeout": 0.2}}
KINDS = [
    (front_end, kind) for front_end in RUN for kind in planned.LOADERS if (front_end, kind) != ("fabric", "several")
]
UNREADABLE = [("trainer", "split in setup"), ("fabric", "split by rank")]
AT_AN_EPOCHS_START = ["indexed", "shared stream", "stream by rank", "stateful stream"]
DEATHS = {"worker 0": {0: ("forward", 3)}, "last batch, then another": {1: ("forward", 8), 2: ("forward", 12)}}


def survive(front_end, kind, folder, deaths, settings=SETTINGS, **options):
    results = outcomes(WORKERS, RUN[front_end], settings, kind, folder, Fate(deaths), **options)
    assert not "".join(each.trace for each in results if isinstance(each, Raised))
    assert len(planned.ends(folder)) == WORKERS - len(deaths)
    return planned.ends(folder)


@seeded
@given(
    st.lists(st.integers(1, 3), min_size=2, max_size=5), st.lists(st.sets(st.integers(0, 4), min_size=1), max_size=20)
)
def test_however_the_workers_change_each_batch_is_exchanged_once(parts, changes):
    """Between any two draws, the workers may become any others. A replacement has the rank, but not the id."""
    ledger, workers = Ledger(parts.__getitem__), {share: f"founder {share}" for share in range(len(parts))}
    held, exchanged, changes, steps = {}, [], list(enumerate(changes)), 6

    def change():
        if changes:
            number, shares = changes.pop()
            kept = {share % len(parts) for share in shares}
            for share in workers.keys() - kept:
                held.pop(workers.pop(share), None)
            workers.update({share: f"{number} {share}" for share in kept - workers.keys()})
        ledger.keep_only(workers.values())

    for position in range(steps):
        ledger.note_step(position, [workers.get(share) for share in range(len(parts))])
        for share, worker in workers.items():
            held.setdefault(worker, []).extend((share, position, part) for part in range(parts[share]))
        change()
        while ledger.owed:
            for worker, item in ledger.next_round(lambda item: workers.get(item.share, min(workers.values()))).items():
                held.setdefault(worker, []).append(item[:3])
            change()
        if position % 2:
            exchanged += [item for items in held.values() for item in items]
            held.clear()
            ledger.note_shared()
    wanted = [
        (share, step, part) for share, count in enumerate(parts) for step in range(steps) for part in range(count)
    ]
    assert sorted(exchanged) == wanted


@pytest.mark.parametrize(("front_end", "kind"), [each for each in KINDS if each not in UNREADABLE])
@pytest.mark.parametrize("deaths", DEATHS)
@pytest.mark.slow_grid
def test_the_survivors_read_a_lost_workers_share(front_end, kind, deaths, tmp_path):
    toy.assert_match(survive(front_end, kind, tmp_path, DEATHS[deaths]), planned.one_process())


@pytest.mark.parametrize("front_end", RUN)
def test_no_batch_grows(front_end, tmp_path):
    toy.assert_match(survive(front_end, "unequal batches", tmp_path, {1: ("forward", 3)}), planned.one_process())
    assert [planned.largest_batch(tmp_path, rank) for rank in range(WORKERS)] == [1, 4, 1]


@pytest.mark.parametrize(
    ("front_end", "options"),
    [
        ("trainer", {"window": 2}),
        ("trainer", {"style": "manual"}),
        *((front_end, {"max_steps": 11}) for front_end in RUN),
        *(("fabric", {"window": 2, "style": style, "max_steps": 3}) for style in ("no sync", "sync")),
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [3, 4])
def test_however_the_loop_counts_its_steps(front_end, options, count, tmp_path):
    found = survive(front_end, "indexed", tmp_path, {1: ("forward", count)}, **options)
    toy.assert_match(found, planned.one_process(options.get("window", 1), options.get("max_steps")))


@pytest.mark.parametrize(("front_end", "kind"), [*KINDS, UNREADABLE[0]])
def test_a_replacement_takes_the_share_over_where_it_stopped(front_end, kind, tmp_path):
    run_alone(planned.supervised, front_end, {"min_workers": 1}, kind, tmp_path, Fate({0: ("forward", 4)}, pace=0.2))
    assert len(planned.ends(tmp_path)) == WORKERS, (tmp_path / "errors").read_text()
    toy.assert_match(planned.ends(tmp_path), planned.one_process())


class HoldsTheLastStep(Fate):
    """The survivors end the epoch only when the replacement is waiting, so it joins as the next one begins."""

    def arm(self):
        self.is_asked, request = threading.Event(), Signals.request
        Signals.request = lambda signals, name: (request(signals, name), name == ADMIT and self.is_asked.set())

    def reach(self, place):
        super().reach(place)
        if len(current_job().view.ids) < WORKERS and current_job().placement.rank == 0:
            assert self.is_asked.wait(20)


@pytest.mark.parametrize(("front_end", "kind"), [each for each in KINDS if each[1] in AT_AN_EPOCHS_START])
def test_a_replacement_joins_as_an_epoch_begins(front_end, kind, tmp_path):
    run_alone(planned.supervised, front_end, {"min_workers": 1}, kind, tmp_path, HoldsTheLastStep({0: ("forward", 8)}))
    errors = (tmp_path / "errors").read_text()
    assert (len(planned.ends(tmp_path)), "disagree" in errors) == (WORKERS, False), errors
    toy.assert_match(planned.ends(tmp_path), planned.one_process())


@pytest.mark.parametrize("kind", AT_AN_EPOCHS_START)
def test_a_checkpoint_from_before_an_epochs_first_batch_resumes_with_all_of_it(kind, tmp_path):
    settings = {"min_workers": WORKERS, "recovery": {"resume_folder": tmp_path / "resume"}}
    deaths = Fate(dict.fromkeys(range(WORKERS), ("forward", 11)))
    outcomes(WORKERS, planned.loop, settings, kind, tmp_path, deaths, style="saves")
    assert list((tmp_path / "resume").glob("recovery-step*"))
    toy.assert_match(survive("fabric", kind, tmp_path, {}, settings, style="saves"), planned.one_process())


@pytest.mark.parametrize(("front_end", "kind"), UNREADABLE)
@pytest.mark.parametrize("count", [4, 8], ids=["in the epoch", "last batch"])
def test_without_a_reader_for_a_share_the_job_stops_and_resumes_exactly(front_end, kind, count, tmp_path):
    settings = {"min_workers": 1, "recovery": {"replacement_timeout": 0.2, "resume_folder": tmp_path / "resume"}}
    _, *survivors = outcomes(WORKERS, RUN[front_end], settings, kind, tmp_path, Fate({0: ("forward", count)}))
    for error in survivors:
        assert "lost worker(s) [0] cannot be read by another, and no replacement came within 0.2 s" in error.message
    toy.assert_match(survive(front_end, kind, tmp_path, {}, settings), planned.one_process())


@pytest.mark.parametrize(
    ("front_end", "kind", "counts"),
    [
        *((front_end, "indexed", (2, 4)) for front_end in RUN),
        *((front_end, kind, (2,)) for front_end in RUN for kind in ("shared stream", "distributed sampler")),
        ("trainer", "several", (2,)),
    ],
    ids=str,
)
def test_a_resume_on_other_numbers_of_workers_keeps_the_global_batch(front_end, kind, counts, tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path / "resume"}}
    for workers in (WORKERS, *counts):
        fate = Fate({0: ("forward", 5)}, signal.SIGUSR1)
        assert messages(workers, RUN[front_end], settings, kind, tmp_path, fate) == ["143"] * workers
    run_workers(1, RUN[front_end], settings, kind, tmp_path, Fate())
    toy.assert_match(planned.ends(tmp_path), planned.one_process())
    assert planned.largest_batch(tmp_path, 0) == planned.BATCH


def with_dropout(front_end, deaths):
    fate, net = Fate(deaths), toy.network(dropout=0.3)

    def loss(model, batch):
        fate.reach("forward")
        return toy.loss_of(model, batch)

    torch.manual_seed(0)
    loader = partial(DataLoader, toy.data(), 2, shuffle=True)
    return toy.train(front_end, {"min_workers": 1}, loader, net=lambda: net, loss=loss), torch.rand(1)


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
def test_a_batch_that_is_taken_over_has_the_random_numbers_of_its_share(front_end):
    lost, *survivors = run_workers(3, with_dropout, front_end, {0: ("forward", 2)})
    assert lost is None
    toy.assert_match(survivors, run_workers(3, with_dropout, front_end, {})[0])
