"""Runs one part of a benchmark on test hosts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.hosts import Hosts

ROOT = Path(__file__).resolve().parent.parent
ONE_HOST, UNSHAPED = "one-host", "unshaped"
_DEADLINE_SECONDS = 4 * 3600


def run_part(
    part: str,
    link: str,
    workers: int = 2,
    per_host: int = 1,
    variables: dict[str, str] | None = None,
    job_settings: dict[str, Any] | None = None,
    **arguments: Any,
) -> Any:
    """With the link ``ONE_HOST``, all workers are on one. ``variables`` and ``job_settings`` are those of the job."""
    print(f"{part}: {workers} workers, {link}", file=sys.stderr, flush=True)
    per_host = workers if link == ONE_HOST else per_host
    rate = None if link in (ONE_HOST, UNSHAPED) else link
    with tempfile.TemporaryDirectory() as folder, Hosts(workers // per_host, rate) as cluster:
        output = Path(folder) / "result.json"
        task = json.dumps({"part": part, "arguments": arguments, "output": str(output), "settings": job_settings or {}})
        processes = []
        try:
            for rank in range(workers):
                host, local_rank = divmod(rank, per_host)
                # In torchrun's terms, which the stock strategy reads too.
                place = {"RANK": rank, "WORLD_SIZE": workers, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": per_host}
                own = cluster.variables(host) | place | {"OMP_NUM_THREADS": 1, "TORCH_CPP_LOG_LEVEL": "ERROR"}
                command = [*cluster.prefix(host, str(ROOT)), sys.executable, "-m", "benchmarks.worker", task]
                environment = os.environ | {name: str(value) for name, value in own.items()} | (variables or {})
                processes.append(subprocess.Popen(command, env=environment))
            deadline = time.monotonic() + _DEADLINE_SECONDS
            while (statuses := [process.poll() for process in processes]) != [0] * workers:
                if any(statuses) or time.monotonic() > deadline:
                    sys.exit(f"The benchmark's workers failed or hang (exit statuses {statuses}).")
                time.sleep(0.5)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return json.loads(output.read_text())
