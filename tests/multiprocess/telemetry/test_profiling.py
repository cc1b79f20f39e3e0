"""The report names the cause in staged runs, and its files are what they claim to be."""

import json
import mmap
import os
import shutil
import subprocess
import time
from dataclasses import replace
from html.parser import HTMLParser
from itertools import pairwise

import pytest
import torch
import toy
from harness import run_alone, run_hosts, run_workers
from hypothesis import given, settings
from hypothesis import strategies as st
from mortal import STRATEGIES
from overrides import overridden
from timed_jobs import Clock, each_front_end, train
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import DistributedConfig, DistributedTrainer, ProfilingReport
from lightning_distrain.comm.instruments import STATS_BYTES
from lightning_distrain.comm.stopwatch import Span
from lightning_distrain.comm.transport import Transport
from lightning_distrain.telemetry import meter, resources
from lightning_distrain.telemetry.worker_stats import Totals, WorkerStats, pack_timeline, unpack_timeline

NAME = "<img src=x onerror=a()>&amp;é"
MEGABYTE = 500 * 500 * 4


def staged(stage, config=None):
    """A step computes for 1 s. The link takes 4 s for a megabyte, if it is slow."""
    clock, count, finish, unsent = Clock(), Transport.count, Transport._finish, [0]
    meter.socket.gethostname = lambda: NAME
    stalls = [0]
    resources.count_stalls = lambda _: stalls[0]

    def counting(transport, label, sent):
        unsent[0] += sent
        count(transport, label, sent)

    def finishing(transport, label, wait):
        seconds, unsent[0] = 4 * unsent[0] / MEGABYTE * (stage == "link"), 0
        seconds += 2 * (
            stage == "worker" and toy.rank() != 1 and transport.all_stats is not None and "exchange" in label
        )
        finish(transport, label, lambda on_slice: clock.spend(seconds, wait(on_slice)))

    def collate(samples):
        return clock.spend(1.5 * (stage == "loader"), torch.stack(samples))

    Transport.count, Transport._finish = counting, finishing
    net = nn.Linear(500, 500, bias=False)
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()), config)
    trainer.enable_profiling()
    data = torch.randn(32 * trainer.executor.world_size, 500)
    for step, batch in enumerate(trainer.model.setup_dataloader(DataLoader(data, 2, collate_fn=collate))):
        is_short = stage == "memory" and step % 2
        stalls[0] += is_short
        seconds = 1 + 2 * (stage == "worker" and toy.rank() == 1) + 3 * is_short
        trainer.training_step(clock.spend(seconds, net(batch).square().mean()))
    return trainer.get_profiling_report() if toy.rank() == 0 else None


def report_of(stage, config=None, workers=2):
    return run_workers(workers, staged, stage, config, transport="gloo", strategy="all_reduce")[0]


@pytest.fixture(scope="module")
def slow_link():
    return report_of("link")


def test_a_healthy_run_has_no_cause():
    report = report_of("healthy")
    assert (report.cause, report.recommendations, report.efficiency, report.step_seconds) == (None, (), 1, 1)
    assert [each.kind for each in report.bottlenecks] == ["compute"]
    assert "No bottleneck" in str(report)


def test_a_slow_link_is_named_and_each_recommendation_gives_what_it_predicts(slow_link):
    assert (slow_link.cause.kind, slow_link.efficiency) == ("communication", pytest.approx(0.2, rel=0.01))
    assert slow_link.link_gigabits == pytest.approx(0.002, rel=0.01)
    assert [each.settings.get("sync_frequency", 1) > 1 for each in slow_link.recommendations] == [True, False]
    in_every_step = slow_link.recommendations[1]
    assert report_of("link", in_every_step.settings).step_seconds == pytest.approx(
        in_every_step.predicted_step_seconds, rel=0.05
    )
    for each in slow_link.recommendations:
        assert overridden(*each.overrides) == DistributedConfig(**each.settings)
        assert each.predicted_gain == slow_link.step_seconds / each.predicted_step_seconds


def test_a_recommendation_replaces_the_compressor_that_the_run_had():
    own = ["+distributed/compressor=topk", "distributed.compressor.density=0.5"]
    report = report_of("link", config := overridden(*own))
    assert report.recommendations
    for each in report.recommendations:
        assert overridden(*own, *each.overrides) == replace(config, **each.settings)


def settings_around_a_resume():
    named, state = [], None
    for config in ({"compressor": "topk"}, {"gradient_compression": True}):
        net = nn.Linear(500, 500, bias=False)
        trainer = DistributedTrainer(net, toy.sgd(net.parameters()), config)
        if state is not None:
            trainer.model.load_training_state(state)
        trainer.enable_profiling()
        for _ in range(8):
            trainer.training_step(net(torch.randn(2, 500)).square().mean())
        named.append(trainer.get_profiling_report().setting)
        state = trainer.model.training_state()
    return named


def test_the_report_names_the_compressor_that_a_checkpoint_brought():
    before, after = run_workers(2, settings_around_a_resume)[0]
    assert "topk" in before
    assert after == before


def test_hosts_with_several_workers_are_told_to_sum_within_them():
    report = run_hosts((2, 2), staged, "link", {"gradient_compression": True}, transport="gloo")[0]
    assert "hierarchical" in [each.settings.get("sync_strategy") for each in report.recommendations]


def test_a_slow_loader_is_named():
    report = report_of("loader")
    (advice,) = report.recommendations
    assert (report.cause.kind, report.cause.seconds) == ("data", 1.5)
    assert (advice.overrides, advice.predicted_step_seconds) == (("data.num_workers=3",), 1)


def test_a_slow_worker_is_named():
    report = report_of("worker", workers=3)
    assert (report.cause.kind, report.cause.worker, report.cause.seconds) == ("slow_worker", 1, 2)
    assert [worker.times.waiting for worker in report.workers] == [2, 0, 2]
    (advice,) = report.recommendations
    assert overridden(*advice.overrides).sync_strategy == "asynchronous"
    assert advice.predicted_step_seconds == pytest.approx(3 / (1 + 1 / 3 + 1), rel=0.02)


def test_stalls_are_put_down_to_memory():
    report = report_of("memory")
    assert (report.cause.kind, report.cause.seconds) == ("memory", pytest.approx(1.5, rel=0.1))
    assert report.recommendations[0].settings == {"batch_size_per_worker": 1, "gradient_accumulation_steps": 2}


def test_a_page_that_comes_from_the_disk_is_a_stall(tmp_path):
    (path := tmp_path / "pages").write_bytes(os.urandom(1 << 20))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        blocks, before = resources.resource.getrusage(0).ru_inblock, resources.count_stalls(torch.device("cpu"))
        assert len(pages[:]) == 1 << 20
        if resources.resource.getrusage(0).ru_inblock == blocks:
            pytest.skip("the temporary folder is in memory")
        assert resources.count_stalls(torch.device("cpu")) > before


def test_a_projection_follows_the_formula_of_a_ring(slow_link):
    assert slow_link.project().step_seconds == pytest.approx(slow_link.step_seconds, rel=0.01)
    there = slow_link.project(workers=1024, gigabits=0.02, latency_ms=0)
    assert there.link_bytes_per_step == 2 * 1023 / 1024 * MEGABYTE
    assert there.step_seconds == pytest.approx(1 + 0.8, rel=0.01)
    assert there.samples_per_second == 2048 / there.step_seconds
    # On so many workers, fewer bits or local steps would cost more in steps than they save.
    assert (there.tuned_setting, there.tuned_step_seconds) == ("4 bits", pytest.approx(1 + 0.8 / 8, rel=0.03))
    assert str(there).startswith("Projection, not a measurement")
    assert slow_link.project(1024, 100, workers_per_host=8).hosts == 128
    assert slow_link.project(workers=1).efficiency == 1
    assert slow_link.project(latency_ms=500).step_seconds == pytest.approx(slow_link.step_seconds + 1, rel=0.01)


def bytes_in_a_step(config):
    net = nn.Linear(1000, 1000, bias=False)
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()), config)
    trainer.enable_profiling()
    for _ in range(8):
        before = trainer.get_metrics().bytes_sent
        trainer.training_step(net(torch.randn(2, 1000)).square().mean())
    return trainer.get_metrics().bytes_sent - before, trainer.get_profiling_report().project(4).link_bytes_per_step


@pytest.mark.parametrize("config", [{}, {"gradient_compression": True}, {"compressor": "topk"}])
def test_a_projection_from_two_workers_gives_the_bytes_of_four(config):
    runs = (run_workers(count, bytes_in_a_step, config, transport="gloo", strategy="all_reduce") for count in (2, 4))
    (_, projected), (sent, _) = (run[0] for run in runs)
    assert projected == pytest.approx(sent, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 1025}, "at most 1024"),
        ({"gigabits": 101}, "at most 100"),
        ({"gigabits": 0}, "above 0"),
        ({"workers": 6, "workers_per_host": 4}, "no multiple"),
        ({"latency_ms": float("nan")}, "latency_ms"),
    ],
)
def test_a_projection_refuses_what_is_past_its_limits(slow_link, arguments, message):
    with pytest.raises(ValueError, match=message):
        slow_link.project(**arguments)


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def assert_names_are_text(page):
    assert f"1 on {NAME}" in page.text
    assert page.tags.count("svg") == 2
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_the_files(slow_link, tmp_path):
    assert_names_are_text(Page(slow_link.save(tmp_path / "new földer").read_text("utf-8")))
    saved = json.loads((tmp_path / "new földer" / "profile.json").read_text())
    assert (saved["cause"]["kind"], saved["workers"][1]["host"]) == ("communication", NAME)
    assert [point["step"] for point in saved["trend"]] == list(range(1, 16))

    events = json.loads((tmp_path / "new földer" / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["name"] for each in events if each["name"] == "process_name"] == [
        f"worker {rank} on {NAME}" for rank in range(2)
    ]
    for track in (1, 2):
        slices = [each for each in events if each["ph"] == "X" and each["pid"] == track]
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(slices))
        computing = [each["dur"] for each in slices if each["name"] == "compute"]
        assert computing == pytest.approx([1e6] * max(14, len(computing)), rel=0.01)


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_the_page_in_a_browser(slow_link, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
    command = ["chromium", *flags, "--dump-dom", slow_link.save_html(tmp_path / "page.html").as_uri()]
    assert_names_are_text(Page(subprocess.run(command, capture_output=True, check=True, timeout=90).stdout.decode()))


def test_a_report_without_steps_says_so(tmp_path):
    assert "No profile yet" in ProfilingReport().save(tmp_path).read_text()
    with pytest.raises(ValueError, match="one exchange"):
        ProfilingReport().project()


def test_a_file_is_written_through_a_link_and_an_error_names_it(tmp_path):
    (tmp_path / "link").symlink_to("file")
    ProfilingReport().save_json(tmp_path / "link")
    assert json.loads((tmp_path / "file").read_text())["steps"] == 0
    with pytest.raises(IsADirectoryError) as error:
        ProfilingReport().save_json(tmp_path)
    assert error.value.filename == str(tmp_path)


def profiled_by_setting(front_end, folder):
    face, _ = train(front_end, {"telemetry": {"profile_folder": folder}, "sync_frequency": 2})
    face.executor._comm.job.end()


@each_front_end
def test_a_profile_folder_gets_the_report_at_the_end(front_end, tmp_path):
    run_workers(2, profiled_by_setting, front_end, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["profile.html", "profile.json", "trace.json"]
    assert len(json.loads((tmp_path / "profile.json").read_text())["workers"]) == 2


def test_a_profile_folder_that_cannot_be_one_is_refused_before_workers_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        DistributedConfig(telemetry={"profile_folder": tmp_path / "file"})
    with pytest.raises(ValueError, match="cannot be made a folder"):
        toy.trainer({"num_workers": 2, "telemetry": {"profile_folder": tmp_path / "file" / "below"}})


def on_the_real_clock(config):
    face, _ = train("plain", config, loss=lambda *args: time.sleep(0.002) or toy.loss_of(*args), profile=not toy.rank())
    return face.get_profiling_report()


@pytest.mark.parametrize(
    "strategy", ["powersgd", "parameter_server", "streaming", "hierarchical_local", "asynchronous"]
)
def test_one_worker_alone_can_profile_any_strategy(strategy, tmp_path):
    report, *others = run_hosts((2, 1), on_the_real_clock, STRATEGIES[strategy])
    assert (others, len(report.workers)) == ([None, None], 3)
    assert 0 < report.efficiency < 1
    assert report.project(64, 1, 4).step_seconds > 0
    assert (report.project().workers, report.project().hosts) == (3, 2)
    assert "Projection" in report.save(tmp_path).read_text()


def test_one_worker_has_a_profile_but_no_link(tmp_path):
    report = run_alone(on_the_real_clock, {})
    assert (report.link_gigabits, report.project(8, 1).workers, report.project().efficiency) == (None, 8, 1)
    assert "Projection" in report.save(tmp_path).read_text()
    with pytest.raises(ValueError, match="needs gigabits"):
        report.project(8)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 1000)), max_size=20), st.text(max_size=40))
def test_a_card_gives_back_its_figures_and_its_spans(parts, host):
    spans, end = [], 100.0
    for phase, milliseconds in parts:
        spans.append(Span(phase, end := end + milliseconds / 1000, milliseconds / 1000))
    stats = WorkerStats(7, 1, True, host, 1e9, Totals(*range(10)), pack_timeline(spans, step_seconds=0))
    assert len(stats.pack()) == STATS_BYTES
    back = WorkerStats.unpack(stats.pack())
    assert back.totals == stats.totals
    assert host.encode(errors="replace").decode().startswith(back.host)
    assert unpack_timeline(back.timeline, after=end) == []
    for phase in range(1, 6):
        both = spans, unpack_timeline(back.timeline, after=0)
        sent, received = (sum(span.seconds for span in each if span.phase == phase) for each in both)
        assert received == pytest.approx(sent)
