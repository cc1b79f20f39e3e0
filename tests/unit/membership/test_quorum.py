"""The quorum's rules, on simulated workers whose records arrive late, and who die or are cut off at any moment."""

import json
import random

import pytest

from lightning_distrain.membership.elastic.quorum import Excluded, Observation, Quorum
from lightning_distrain.membership.elastic.view import Loss, Member, View

TIMEOUT = 40
MORE_SEEDS = [pytest.param(range(start, start + 40), marks=pytest.mark.slow) for start in range(40, 200, 40)]
each_seed = pytest.mark.parametrize("seeds", [range(40), *MORE_SEEDS], ids=str)


class Cluster:
    """At each tick of its clock, some workers read some of the others' records, and some advance."""

    def __init__(self, seed, may_divide=False):
        self.random, self.now, self.may_divide = random.Random(seed), 0, may_divide
        self.size = self.random.randint(2, 6)
        self.first = View(0, tuple(Member(f"w{slot}", slot, slot, "", 0) for slot in range(self.size)), self.size)
        self.alive, self.published, self.read, self.heard_at, self.history = {}, {}, {}, {}, {}
        self.far_side, self.excluded = set(), {}
        for member in self.first.members:
            self.start(member, self.first)

    def start(self, member, view):
        self.alive[member.id] = quorum = Quorum(member, view, self.size, self.may_divide)
        self.published[member.id], self.history[member.id] = json.dumps(quorum.record()), [view]

    def kill(self, worker):
        del self.alive[worker]

    def run(self, ticks):
        for _ in range(ticks):
            self.now += 1
            for worker in self.random.sample(list(self.alive), len(self.alive)):
                if self.random.random() < 0.7:
                    self._advance(worker, self.alive[worker])

    def settle(self):
        self.run(4 * TIMEOUT)
        return {worker: quorum.view for worker, quorum in self.alive.items()}

    def _advance(self, worker, quorum):
        try:
            quorum.advance({each: self._observe(worker, each) for each in quorum.view.ids if each != worker})
        except Excluded as cause:
            self.excluded[worker] = str(cause)
            self.kill(worker)
            return
        self.published[worker] = json.dumps(quorum.record())
        if quorum.view != self.history[worker][-1]:
            self.history[worker].append(quorum.view)

    def _observe(self, worker, other):
        pair, loss = (worker, other), None
        if (worker in self.far_side) != (other in self.far_side):
            loss = Loss.CUT_OFF if self.now - self.heard_at.setdefault(pair, self.now) > TIMEOUT else None
        elif self.random.random() < 0.5:
            self.heard_at[pair] = self.now
            if other in self.alive:
                self.read[pair] = json.loads(self.published[other])
            else:
                loss = Loss.DEAD
        return Observation(self.read.get(pair, {}), loss)


def assert_one_history(cluster):
    """Two workers that are in each other's view of one generation have the same view, in all its fields."""
    for worker, views in cluster.history.items():
        for view in (each for each in views if worker in each.ids):
            for other in (each for each in view.ids if each in cluster.alive and worker in cluster.alive):
                assert [each for each in cluster.history[other] if each.generation == view.generation] == [view]


@each_seed
def test_without_a_fault_nothing_changes(seeds):
    for cluster in map(Cluster, seeds[:4]):
        assert cluster.settle() == dict.fromkeys(cluster.first.ids, cluster.first)


@each_seed
def test_whenever_workers_die_the_rest_agree_on_exactly_themselves(seeds):
    for cluster in map(Cluster, seeds):
        for _ in range(cluster.random.randrange(1, cluster.size)):
            cluster.run(cluster.random.randrange(6))
            cluster.kill(cluster.random.choice(list(cluster.alive)))
        survivors, views = list(cluster.alive), cluster.settle()
        assert [(view.ids, view.has_quorum) for view in views.values()] == [(survivors, True)] * len(survivors)
        assert_one_history(cluster)


@each_seed
def test_a_view_has_each_survivors_count_of_results_at_its_alarm(seeds):
    for cluster in map(Cluster, seeds):
        generations = {worker: quorum.generation for worker, quorum in cluster.alive.items()}
        cluster.kill(cluster.random.choice(list(cluster.alive)))
        counts = dict.fromkeys(cluster.alive, 0)
        for _ in range(20):
            for worker, quorum in cluster.alive.items():
                counts[worker] += quorum.note_result(generations[worker], "all") is not None
            cluster.run(1)
        for view in cluster.settle().values():
            assert view.results == {worker: {"all": count} for worker, count in counts.items()}


@each_seed
@pytest.mark.parametrize("may_divide", [False, True])
def test_after_a_partition_the_larger_side_goes_on_and_equal_halves_know_of_each_other(may_divide, seeds):
    for cluster in (Cluster(seed, may_divide) for seed in seeds):
        cluster.run(cluster.random.randrange(6))
        everyone = set(cluster.alive)
        cluster.far_side = set(cluster.random.sample(sorted(everyone), cluster.random.randrange(1, cluster.size)))
        views = cluster.settle()
        for side in (cluster.far_side, everyone - cluster.far_side):
            is_half = 2 * len(side) == cluster.size
            goes_on = 2 * len(side) > cluster.size or (is_half and (may_divide or "w0" in side))
            for view in map(views.get, side):
                assert (set(view.ids), view.has_quorum) == (side, goes_on)
                rival = views[min(everyone - side)]
                assert (view.division_from(rival) is not None) == (is_half and may_divide)
        assert_one_history(cluster)


@each_seed
def test_an_evicted_worker_ends_and_the_others_stay(seeds):
    for cluster in map(Cluster, seeds):
        asker, victim = cluster.random.sample(list(cluster.alive), 2)
        cluster.alive[asker].raise_alarm(cluster.alive[asker].generation, evict=[victim])
        views = cluster.settle()
        assert list(cluster.excluded) == [victim]
        assert all(view.ids == list(views) and view.losses == {victim: Loss.EVICTED} for view in views.values())


@each_seed
def test_a_joiner_is_admitted_by_all_or_by_none_even_if_a_worker_dies_meanwhile(seeds):
    outcomes = set()
    for cluster in map(Cluster, seeds):
        cluster.kill(f"w{cluster.size - 1}")
        view = cluster.settle()["w0"]
        cluster.start(joiner := Member("joiner", cluster.size - 1, 0, "", 0), view)
        cluster.alive["w0"].raise_alarm(cluster.alive["w0"].generation, joining=[joiner])
        cluster.run(cluster.random.randrange(12))
        if cluster.size > 2:
            cluster.kill(cluster.random.choice(view.ids))
        views = cluster.settle()
        # If the only worker that had admitted it has died, the joiner ends, and its launcher starts another.
        assert cluster.excluded in ({}, {"joiner": "the others have gone on without it"})
        outcomes.add(is_admitted := "joiner" in views and cluster.alive["joiner"].generation is not None)
        members = [worker for worker in views if is_admitted or worker != "joiner"]
        assert [each.ids for each in views.values()] == [members] * len(views)
        # The joiner's launcher ends a frozen worker only if it reads of that loss, which may be from the joiner.
        assert all(set(each.lost) >= set(cluster.first.ids) - set(views) for each in views.values())
    assert outcomes == {False, True}


def test_a_joiner_ends_when_its_job_has():
    cluster = Cluster(0)
    cluster.start(Member("joiner", 0, 0, "", 0), cluster.first)
    for worker in cluster.first.ids:
        cluster.kill(worker)
    cluster.run(1000)
    assert cluster.excluded == {"joiner": "the job that it was to join has ended"}
