"""Test hosts that each have a name and a disk of their own, and the commands that a user would run on them."""

import os
import sys
from contextlib import ExitStack, contextmanager

from harness import ROOT, Program

from benchmarks.hosts import INTERFACE, Hosts

PORT = 29500
MARKER = b"These are the bytes of a tensor that is known."
_CAPTURE = f"""
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("{INTERFACE}", 0))
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        file.write(tap.recv(1 << 17))
"""


class Site:
    def __init__(self, hosts, names, folder, cleanup):
        self.hosts, self.index, self.folder, self._cleanup = hosts, names.index, folder, cleanup
        self._names, self.disk = names, folder / "disk"
        self.disk.mkdir()

    def address(self, name):
        return self.hosts.address(self.index(name))

    def boot(self):
        for index, name in enumerate(self._names):
            (self.folder / name).mkdir()
            self.hosts.run(index, f"hostname {name}", f"mount --bind {self.folder / name} {self.disk}")

    def run(self, name, *command, **variables):
        prefix = self.hosts.prefix(self.index(name), str(self.folder))
        variables |= {"OMP_NUM_THREADS": 1, "PYTHONPATH": os.environ["PYTHONPATH"]}
        return self._cleanup.enter_context(Program(*prefix, *command, cwd=self.folder, variables=variables))

    def train(self, name, **variables):
        variables = {"MASTER_PORT": PORT, "EPOCHS": 400, "STARTUP": 120} | variables
        script = ROOT / "tests" / "scripts" / "open_job.py"
        return self.run(name, sys.executable, script, self.folder, self.disk, **variables)

    def capture(self, name):
        """Return a file that gets every frame on the host's link."""
        path = self.folder / f"{name}.frames"
        self.run(name, sys.executable, "-c", _CAPTURE, path).wait_for(path.exists)
        return path

    def steps(self, name):
        """The epoch, the number of workers and the batch size of each step that the host has taken."""
        path = self.folder / f"{name}.steps"
        lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def trains_among(self, name, workers):
        return [size for _, size, _ in self.steps(name)[-10:]] == [workers] * 10


@contextmanager
def site(folder, *names, link=None):
    with Hosts(len(names), link) as hosts, ExitStack() as cleanup:
        yield Site(hosts, names, folder, cleanup)
