"""The cost model: what communication adds to a step. The tuner, the recommendations and projections all use it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning_distrain.telemetry.quality import steps_needed

HIDDEN_SHARE = 0.08
"""Communication counts as hidden if it adds no more than this to the time of a step without it."""
MERGING_SHARE = 0.07
"""What encoding and merging may add besides. Short periods need fewer steps than ``steps_needed`` says."""
DELAYED_LOCAL_SHARE = 0.02
"""What local steps may add on a link with delay, where short periods lose more to waiting than the model knows."""
LEAST_GAIN = 0.15
"""The share of a step's time that must be saved before the exact result is given up."""
_NEGLIGIBLE_SECONDS = 1e-3
_OVERLAPPING_SHARE_OF_BACKWARD = 0.75
_PASSES_OF_A_MERGE = 20
_PERIODS = (2, 4, 8, 16, 32, 64, 128)
_OVERLAPS = (0, 1, 2, 4)


@dataclass(frozen=True)
class Cluster:
    workers: int
    hosts: int
    """The number of hosts. On a single host each worker counts as one, as the link there is memory or a bus."""
    bytes_per_second: float
    """The rate at which one host can send."""
    latency: float = 0.0
    """The seconds that a message without data takes, which is half of a round trip."""
    is_one_host: bool = False


@dataclass(frozen=True)
class Codec:
    """One way of encoding the whole model, with its measured cost."""

    name: str
    compressor: Any
    """The value of the config's ``compressor`` that selects this codec. None: uncompressed."""
    pattern: Literal["ring", "shards", "gather"]
    payload_bytes: float
    encode_seconds: float
    decode_seconds: float
    is_the_users: bool = False
    """Whether the user's config already selects this compressor."""
    bits: int | None = None


@dataclass(frozen=True)
class Workload:
    """One worker's step, without communication."""

    seconds: float
    backward_seconds: float
    """The time of the backward pass that overlaps with the transfer of the gradients."""
    tail_share: float
    """The share of the gradients that is ready too late for its transfer to overlap with backward."""
    copy_seconds: float
    """The time for one pass over all parameters."""
    outer_seconds: float = 0.0
    """The time for the outer optimizer's matrix products."""


@dataclass(frozen=True)
class Setting:
    codec: Codec
    period: int = 1
    overlap: int = 0
    fragments: int = 1
    is_hierarchical: bool = False
    is_period_pinned: bool = False
    """Whether all choices have this period, so that its cost in quality does not count."""

    def __str__(self) -> str:
        text = self.codec.name + ", summed within each host first" * self.is_hierarchical
        text += f", every {self.period} steps" * (self.period > 1)
        return text + f", merged {self.overlap} step{'s' * (self.overlap > 1)} later" * (self.overlap > 0)

    def link_bytes(self, workers: int, hosts: int) -> float:
        """Return the bytes that one host sends in one exchange."""
        return self.copies(workers, hosts) * self.codec.payload_bytes

    def copies(self, workers: int, hosts: int) -> float:
        """Return how many payloads one host sends in one exchange."""
        senders = hosts if self.is_hierarchical else workers
        per_host = senders / hosts
        copies = {
            "ring": 2 * (senders - 1) / senders * (hosts > 1),
            "shards": 2 * per_host * (senders - per_host) / senders,
            "gather": per_host * (senders - per_host),
        }
        return copies[self.codec.pattern]

    def encoding_seconds(self, workload: Workload, cluster: Cluster) -> float:
        """Return the time per step that is spent on encoding, decoding and merging."""
        senders = cluster.hosts if self.is_hierarchical else cluster.workers
        decodes = {"ring": 1, "shards": 3, "gather": senders + 1}[self.codec.pattern]
        seconds = self.codec.encode_seconds + decodes * self.codec.decode_seconds
        if self.period > 1:
            seconds = (seconds + _PASSES_OF_A_MERGE * workload.copy_seconds + workload.outer_seconds) / self.period
        return seconds + 4 * workload.copy_seconds * (senders < cluster.workers)

    def exposed_seconds(self, workload: Workload, cluster: Cluster) -> float:
        """Return the transfer time per step that does not overlap with other work."""
        transfer = self.link_bytes(cluster.workers, cluster.hosts) / cluster.bytes_per_second
        delay = self.delay_seconds(cluster)
        if self.period > 1:
            # An overlap should also hide the round trip in which a lost packet is sent again.
            delay += 2 * cluster.latency * bool(self.overlap)
            return max(0.0, transfer - self.fragments * (self.overlap * workload.seconds - delay)) / self.period
        behind_backward = _OVERLAPPING_SHARE_OF_BACKWARD * workload.backward_seconds
        return max(transfer * workload.tail_share, transfer - behind_backward) + delay

    def delay_seconds(self, cluster: Cluster) -> float:
        """Return the time that an exchange would take on a link of unlimited rate."""
        senders = cluster.hosts if self.is_hierarchical else cluster.workers
        trips = {"ring": 2 * (cluster.hosts - 1), "shards": 2 if senders > 2 else 1, "gather": 1}[self.codec.pattern]
        return trips * cluster.latency

    def added_seconds(self, workload: Workload, cluster: Cluster) -> float:
        return self.encoding_seconds(workload, cluster) + self.exposed_seconds(workload, cluster)

    def steps_needed(self, cluster: Cluster) -> float:
        replicas = cluster.hosts if self.is_hierarchical else cluster.workers
        return steps_needed(replicas, 1 if self.is_period_pinned else self.period, self.codec.bits)

    def cost_seconds(self, workload: Workload, cluster: Cluster) -> float:
        """Return the time that is added to a step, with that of the further steps needed for the same loss."""
        step = workload.seconds + self.added_seconds(workload, cluster)
        return step * self.steps_needed(cluster) - workload.seconds


def allowance(setting: Setting, workload: Workload, cluster: Cluster) -> float:
    """Return the seconds that the setting may add to a step."""
    seconds = HIDDEN_SHARE * workload.seconds
    if setting.period > 1 and not setting.is_period_pinned:
        merging = min(setting.encoding_seconds(workload, cluster), MERGING_SHARE * workload.seconds)
        seconds = DELAYED_LOCAL_SHARE * workload.seconds if cluster.latency > seconds else seconds + merging
    return max(seconds, _NEGLIGIBLE_SECONDS)


def ladder(base: Setting, codecs: list[Codec], for_local_steps: Codec | None) -> list[Setting]:
    """List the settings to choose from, the gentlest first: each codec at the period of ``base``, then local steps."""
    settings = [replace(base, codec=codec) for codec in codecs]
    if for_local_steps is not None:
        settings += [
            replace(base, codec=for_local_steps, period=period, overlap=overlap, fragments=1)
            for period in _PERIODS
            for overlap in _OVERLAPS
            if overlap <= period // 2
        ]
    return settings


def is_worth_leaving(settings: list[Setting], workload: Workload, cluster: Cluster, gain: float = LEAST_GAIN) -> bool:
    """Return whether to leave the first setting: never on one host, and an exact one only if that saves ``gain``."""
    gain *= settings[0].period == 1 and settings[0].codec.compressor is None
    steps = [workload.seconds + setting.cost_seconds(workload, cluster) for setting in settings]
    return not cluster.is_one_host and min(steps) <= (1 - gain) * steps[0]


def gentlest(settings: list[Setting], workload: Workload, cluster: Cluster) -> Setting:
    """Return the first setting whose cost is within ``allowance``, or else the first within that of the fastest."""
    if not is_worth_leaving(settings, workload, cluster):
        return settings[0]
    costs = [(setting.cost_seconds(workload, cluster), setting) for setting in settings]
    is_any_hidden = any(seconds <= allowance(setting, workload, cluster) for seconds, setting in costs)
    least = 0.0 if is_any_hidden else min(seconds for seconds, _ in costs)
    return next(setting for seconds, setting in costs if seconds <= least + allowance(setting, workload, cluster))
