"""Hosts with a GPU each and a token, as on rented machines. They are processes on loopback."""

import growing
import planned
import pytest
import toy
from feedback_rule import each_encodes, simulate
from front_ends import each_front_end
from gpu_jobs import fit, with_a_gpu_each
from harness import on_hosts, run_workers
from joining import share_handed_over

from lightning_distrain.compression.quantize import QuantizeCompressor

pytestmark = pytest.mark.cuda


each_lightning_front_end = pytest.mark.parametrize("front_end", planned.RUN)


def with_token(count):
    return with_a_gpu_each(each | {"DISTRAIN_TOKEN": growing.TOKEN} for each in on_hosts(*[1] * count))


@each_front_end
def test_a_job_with_a_token_equals_one_process(front_end):
    results = run_workers(2, toy.train, front_end, variables=with_token(2))
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(), 4)), 1e-9)


def test_compression_with_a_token_equals_its_simulation():
    compressor = QuantizeCompressor()
    results = run_workers(2, fit, "auto", {"compressor": compressor}, variables=with_token(2))
    toy.assert_match(results, simulate(each_encodes(compressor), 21, 2), 1e-6)


@each_lightning_front_end
@pytest.mark.slow
def test_a_job_that_grows_equals_one_process(front_end, tmp_path):
    hosts, fate = with_a_gpu_each(growing.hosts(3, "2:4")), growing.Waiting(tmp_path, 2, 3)
    run_workers(3, growing.on_a_host, front_end, {}, "indexed", tmp_path, 2, fate, variables=hosts)
    assert len(planned.ends(tmp_path)) == 3
    toy.assert_match(planned.ends(tmp_path), planned.one_process(), 1e-9)


@pytest.mark.parametrize(
    "more", [{}, {"sync_frequency": 3, "local_steps": {"overlap": 1}}], ids=["every step", "local steps"]
)
@pytest.mark.slow
def test_with_compression_a_joiner_catches_up_in_the_background_to_the_same_bits(more, tmp_path):
    assert share_handed_over({"gradient_compression": True} | more, tmp_path, 2, with_a_gpu_each) < 0.1
