"""Runs the scripts of ``tests/scripts`` under each launcher."""

import json

import pytest
from harness import ROOT, free_port

from benchmarks import hosts

SCRIPTS = ROOT / "tests" / "scripts"
needs_hosts = pytest.mark.skipif(hosts.unavailable() is not None, reason=str(hosts.unavailable()))


def job(front_end, *options, **settings):
    return [SCRIPTS / "job.py", front_end, f"settings={json.dumps(settings)}", *options]


def torchrun(workers):
    return ["torchrun", f"--nproc-per-node={workers}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
