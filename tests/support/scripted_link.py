"""A link whose speed the test describes to ``auto_tune``."""

import logging

from lightning_distrain.engine import tuning
from lightning_distrain.telemetry import probe, tuner
from lightning_distrain.telemetry.costs import Cluster, Workload
from lightning_distrain.telemetry.situation import Situation

FAST, SLOW, SLOWER, CRAWLING = 1e9, 5e4, 1e4, 1e3
"""Bytes in a second, for the toy network's 13 kB and a step of 1 s."""


def script_link(*rates):
    """The link has these rates at one measurement after another, then the last. Each step asks for a measurement."""
    rates = list(rates)

    def measure(comm, _):
        rate = comm.all_gather_object("the scripted link", rates.pop(0) if len(rates) > 1 else rates[0])[0]
        workers = comm.world_size
        return Cluster(workers, workers, rate) if workers > 1 else probe.measure_link(comm, 0)

    tuning.measure_link = measure
    Situation.workload = lambda *_: Workload(1.0, 0.0, 1.0, 0.0)
    tuner.Watch.is_due = lambda _: True


class Heard(logging.Handler):
    def __init__(self):
        super().__init__()
        self.choices = []
        logging.getLogger("lightning_distrain").addHandler(self)

    def emit(self, record):
        if record.getMessage().startswith("auto_tune chose"):
            self.choices.append(record.getMessage())

    @property
    def names(self):
        return [text.partition("\n")[0].removeprefix("auto_tune chose: ")[:-1] for text in self.choices]
