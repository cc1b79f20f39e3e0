from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_distrain.data import growth

FURTHER = 5000


@settings(derandomize=True, max_examples=300, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.sets(st.integers(0, 5)), st.integers(0, 30))
def test_the_global_batch_stays_and_no_batch_grows(sizes, present, further):
    slots = (*(slot for slot in sorted(present) if slot < len(sizes)), *range(FURTHER, FURTHER + further))
    dealing = growth.deal(tuple(sizes), tuple(map(str, slots)), slots)
    assert sum(dealing.sizes) == sum(sizes)
    assert min(dealing.sizes) >= 1
    if not further:
        assert dealing == (tuple(sizes), None)
    for size, owner in zip(dealing.sizes, dealing.owners or (), strict=bool(further)):
        assert size <= (sizes[int(owner)] if owner and int(owner) < FURTHER else min(sizes))


def test_batches_keep_their_proportions_and_two_samples():
    def sizes(founders, workers):
        slots = (*range(len(founders)), *range(FURTHER, FURTHER + workers - len(founders)))
        return growth.deal(founders, tuple(map(str, slots)), slots).sizes

    assert sizes((8, 8), 3) == (6, 5, 5)
    assert sizes((32, 8), 4) == (24, 6, 5, 5)
    assert sizes((3, 3), 5) == (2, 2, 2)
