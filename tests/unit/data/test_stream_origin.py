from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_distrain.data.stream_origin import Origin

LENGTH = 200


def rest_of(origin):
    return [*origin.owed, *range(origin.used + len(origin.owed), LENGTH)]


@settings(derandomize=True, max_examples=300, database=None)
@given(st.lists(st.lists(st.booleans(), max_size=12), max_size=8))
def test_however_often_a_pass_resumes_each_unit_is_trained_on_once(runs):
    """In each run, some of the units that are read are trained on."""
    origin, trained = Origin(), []
    for run in runs:
        trained += [place for place, is_trained in zip(rest_of(origin), run, strict=False) if is_trained]
        untrained = [number for number, is_trained in enumerate(run, origin.used) if not is_trained]
        origin = Origin.of(origin.moved(0, origin.used + len(run), untrained).state(1))
    assert sorted(trained + rest_of(origin)) == list(range(LENGTH))


def test_whole_steps_that_are_owed_need_no_list():
    assert Origin().moved(2, 24, range(12, 24)) == Origin(2, 12)
