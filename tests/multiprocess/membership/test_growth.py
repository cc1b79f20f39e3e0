"""A job that grows ends with the weights of one process on its founders' global batch."""

import growing
import planned
import pytest
from growing import Waiting, hosts, on_a_host, sizes
from harness import messages, outcomes, run_workers
from toy import assert_match

each_front_end = pytest.mark.parametrize("front_end", planned.RUN)


def grow(front_end, kind, folder, founders, count, fate, settings=None, **options):
    variables = hosts(count, f"{founders}:4")
    run_workers(
        count, on_a_host, front_end, settings or {}, kind, folder, founders, fate, variables=variables, **options
    )
    return planned.ends(folder)


def assert_as_one_process(ends, workers, window=1):
    assert len(ends) == workers
    for index, expected in enumerate(planned.one_process(window)):
        assert_match([end[index] for end in ends], expected)


@each_front_end
@pytest.mark.parametrize("kind", ["indexed", "loader workers", "stateful", "shared stream"])
@pytest.mark.slow_grid
def test_a_third_host_takes_a_third_of_each_batch(tmp_path, front_end, kind):
    assert_as_one_process(grow(front_end, kind, tmp_path, 2, 3, Waiting(tmp_path, 2, 3)), 3)
    for host in range(3):
        assert sorted(set(sizes(tmp_path, host, 3)))[-1] == 2


@pytest.mark.slow
@each_front_end
def test_one_host_grows_to_three(tmp_path, front_end):
    assert_as_one_process(grow(front_end, "indexed", tmp_path, 1, 3, Waiting(tmp_path, 2, 3)), 3)
    assert max(sizes(tmp_path, 2, 3)) == 2


@pytest.mark.slow
@each_front_end
def test_a_job_that_has_grown_goes_on_without_its_first_host(tmp_path, front_end):
    fate, settings = Waiting(tmp_path, 2, 3, deaths={0: 10}), {"recovery": {"max_restarts": 0}}
    variables = hosts(3, "2:3")
    first, *others = outcomes(3, on_a_host, front_end, settings, "indexed", tmp_path, 2, fate, variables=variables)
    assert others == [None, None], (first, others)
    assert_as_one_process(planned.ends(tmp_path), 2)
    assert max(sizes(tmp_path, 2, 2)) == 3


@pytest.mark.slow
def test_growing_keeps_the_windows_of_accumulation(tmp_path):
    assert_as_one_process(grow("trainer", "indexed", tmp_path, 2, 3, Waiting(tmp_path, 2, 3), window=2), 3, window=2)


def without_a_token(folder):
    del growing.os.environ["DISTRAIN_TOKEN"]
    on_a_host("fabric", {}, "indexed", folder, 1, None)


def test_a_job_that_can_grow_needs_a_token(tmp_path):
    [message] = messages(1, without_a_token, tmp_path, variables=hosts(1, "1:2"))
    assert "needs a token" in message
    assert "distrain token" in message
