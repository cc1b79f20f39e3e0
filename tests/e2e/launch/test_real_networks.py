"""Jobs on test hosts with firewalls, routers and disks of their own, started as a user would."""

import json
import shutil
import sys

import pytest
import torch
from growing import TOKEN
from launching import needs_hosts
from real_network import MARKER, PORT, site
from toy import assert_match

from benchmarks import ledger_job

pytestmark = [needs_hosts, pytest.mark.skipif(shutil.which("nft") is None, reason="needs nftables")]


def assert_undisturbed(folder, workers):
    """The model counts how often it has been trained on each sample, so this also shows that each was used once."""
    ends = [torch.load(path) for path in folder.glob("*.end")]
    assert [each["wrong_totals"] for each in ends] == [0] * workers
    assert_match([each["weights"] for each in ends], dict(ledger_job.undisturbed(ends[0]["epochs"])), 1e-9)


def output_of(program, status=0):
    assert program.finish() == status, program.output
    return program.output


@pytest.mark.timeout(400)
def test_a_job_grows_through_nat_loses_its_first_host_stops_and_resumes(tmp_path):
    with site(tmp_path, "a", "b", "c", "d", "stranger") as net:
        for name in "cd":
            net.hosts.put_behind_nat(net.index(name))
        for name in "abcd":
            net.hosts.open_only(net.index(name), PORT)
        net.boot()
        frames, job = net.capture("b"), {"NNODES": "2:8", "DISTRAIN_TOKEN": TOKEN}
        via_a, via_b = ({"MASTER_ADDR": net.address(name)} | job for name in "ab")

        a, b = net.train("a", NODE_RANK=0, **via_a), net.train("b", **via_a)
        b.wait_for(lambda: net.trains_among("b", 2))
        c, stranger = net.train("c", **via_a), net.train("stranger", **via_a | {"DISTRAIN_TOKEN": TOKEN[::-1]})
        assert "it has another DISTRAIN_TOKEN" in output_of(stranger, 1)
        c.wait_for(lambda: net.trains_among("c", 3))
        assert sorted(net.steps(name)[-1][2] for name in "abc") == [5, 5, 6]
        assert "c has joined the job" in c.output
        assert all(TOKEN not in " ".join(each.cmdline()) for each in c.processes())
        listening = {line.split()[3] for line in output_of(net.run("b", "ss", "-ltnH")).splitlines()}
        assert {each for each in listening if not each.startswith("127.0.0.1:")} == {f"*:{PORT}"}

        net.hosts.set_link(net.index("a"), up=False)
        a.__exit__()
        c.wait_for(lambda: net.trains_among("c", 2))
        assert f"Worker 0 on a is cut off (no answer from {net.address('a')}, port {PORT})" in b.output
        d = net.train("d", **via_b)
        d.wait_for(lambda: net.trains_among("d", 3))

        place = f"{net.address('b')}:{PORT}"
        status = json.loads(output_of(net.run("stranger", "distrain", "status", place, "--json", **job)))
        assert [(host["name"], host["devices"]) for host in status["hosts"]] == [(name, {"CPU": 1}) for name in "bcd"]
        assert (status["state"], list(status["losses"])) == ("training", ["train_loss"])
        assert [event["text"][:22] for event in status["events"]] == [
            "A worker has joined fr",
            "Worker 0 on a is cut o",
            "A worker has joined fr",
        ]
        assert "interrupted.ckpt on b" in output_of(net.run("stranger", "distrain", "stop", place, **job))
        outputs = [output_of(each, 143) for each in (b, c, d)]

        via_b["EPOCHS"] = net.steps("b")[-1][0] + 3
        hosts = [net.train("b", NODE_RANK=0, **via_b), net.train("d", **via_b)]
        outputs += map(output_of, hosts)
        assert_undisturbed(tmp_path, 2)
        assert not net.steps("stranger")
        captured = frames.read_bytes()
        assert len(captured) > 1e6
        assert MARKER not in captured
        assert b"the gradient exchange" not in captured
        assert not [text for text in outputs if TOKEN in text or "Traceback" in text]
        assert not [path for path in tmp_path.rglob("*.ckpt") if TOKEN.encode() in path.read_bytes()]


def test_a_token_works_through_a_mapped_port_and_over_ipv6(tmp_path):
    with site(tmp_path, "a", "b", "c") as net:
        net.hosts.put_behind_nat(0, mapped=(41000, PORT))
        for index in (1, 2):
            net.hosts.run(index, f"ip address add fd00::{index}/64 dev eth0 nodad")
        net.hosts.run(2, "ip -4 address flush dev eth0")
        net.boot()
        job = {"NNODES": "2:3", "DISTRAIN_TOKEN": TOKEN, "MASTER_ADDR": net.address("a")}
        net.train("a", NODE_RANK=0, **job)
        net.train("b", MASTER_PORT=41000, **job)
        c = net.train("c", MASTER_PORT=41000, **job | {"MASTER_ADDR": "fd00::1"})
        c.wait_for(lambda: net.trains_among("c", 3))
        table = output_of(net.run("c", "distrain", "status", "[fd00::1]:41000", DISTRAIN_TOKEN=TOKEN))
        assert "through b" in table


def test_without_a_token_a_job_answers_only_its_founders(tmp_path):
    with site(tmp_path, "a", "b", "stranger") as net:
        net.boot()
        frames, job = net.capture("b"), {"NNODES": 2, "MASTER_ADDR": net.address("a")}
        a, b = net.train("a", NODE_RANK=0, **job), net.train("b", NODE_RANK=1, **job)
        b.wait_for(lambda: net.trains_among("b", 2))
        assert MARKER in frames.read_bytes()
        b.__exit__()
        a.wait_for(lambda: net.trains_among("a", 1))
        stranger = net.train("stranger", NODE_RANK=1, STARTUP=3, **job)
        assert "answers only its founders" in output_of(stranger, 1)
        b = net.train("b", NODE_RANK=1, **job)
        b.wait_for(lambda: net.trains_among("a", 2))
        assert "It has stopped at step" in output_of(net.run("b", "distrain", "stop", f"{net.address('a')}:{PORT}"))
        assert [each.finish() for each in (a, b)] == [143, 143]
        assert not net.steps("stranger")


@pytest.mark.parametrize("token", [{}, {"DISTRAIN_TOKEN": TOKEN}], ids=["plain", "token"])
def test_a_job_across_a_long_delay_ends_cleanly(tmp_path, token):
    with site(tmp_path, "a", "b", link="100mbit,300ms") as net:
        net.boot()
        job = {"NNODES": 2, "MASTER_ADDR": net.address("a"), "MASTER_PORT": PORT} | token
        script = "import lightning_distrain as ld; print(ld.ParallelExecutor({'min_workers': 1}).rank)"
        command, job["WORLD_SIZE"] = [sys.executable, "-c", script], 2
        hosts = [net.run(name, *command, RANK=rank, **job) for rank, name in enumerate("ab")]
        assert [output_of(each) for each in hosts] == ["0\n", "1\n"]
