"""The job's shape, from each launcher's variables."""

import socket
import sys

import lightning as L
import pytest
import torch
from lightning.fabric.plugins.environments import ClusterEnvironment

from lightning_distrain import DistrainEnvironment, DistrainFabricStrategy, DistrainStrategy, DistributedConfig
from lightning_distrain.config.presets import PRESETS
from lightning_distrain.launch import devices
from lightning_distrain.membership import network
from lightning_distrain.membership.placement import Placement, Request, place


def variables(text):
    return dict(entry.split("=") for entry in text.split())


MEET = " MASTER_ADDR=first MASTER_PORT=1234"
TORCHRUN = "RANK=5 WORLD_SIZE=6 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=2" + MEET
POD = "RANK=1 WORLD_SIZE=2" + MEET
SLURM = (
    "SLURM_NTASKS=5 SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_NNODES=3 SLURM_JOB_ID=77 "
    "SLURM_TASKS_PER_NODE=2(x2),1 SLURM_NODELIST=gpu[03-04,9],big"
)
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"


@pytest.mark.parametrize(
    ("text", "wishes", "expected"),
    [
        ("", {}, (0, 1, 0, 1, 0, 1, "127.0.0.1")),
        ("", {"automatic_per_host": 4}, (0, 4, 0, 4, 0, 1, "127.0.0.1")),
        (MEET, {"num_workers": 3, "automatic_per_host": 8}, (0, 3, 0, 3, 0, 1, "127.0.0.1")),
        ("NODE_RANK=1" + MEET, {"num_hosts": 2, "per_host": 2}, (2, 4, 0, 2, 1, 2, "first")),
        ("NODE_RANK=2 NNODES=3" + MEET, {"num_workers": 6}, (4, 6, 0, 2, 2, 3, "first")),
        ("NODE_RANK=1 WORLD_SIZE=8" + MEET, {"per_host": 4}, (4, 8, 0, 4, 1, 2, "first")),
        ("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4" + MEET, {"num_hosts": 2}, (3, 4, 1, 2, 1, 2, "first")),
        (POD, {"num_hosts": 2, "per_host": 4}, (4, 8, 0, 4, 1, 2, "first")),
        (POD, {"num_hosts": 2, "automatic_per_host": 4}, (4, 8, 0, 4, 1, 2, "first")),
        (POD, {"num_hosts": 2, "num_workers": 2, "automatic_per_host": 4}, (1, 2, 0, 1, 1, 2, "first")),
        (POD, {}, (1, 2, 0, 1, 1, 2, "first")),
        (TORCHRUN, {"num_workers": 6}, (5, 6, 1, 2, 1, 2, "first")),
        (f"{SLURM} {TORCHRUN}", {}, (5, 6, 1, 2, 1, 2, "first")),
        (SLURM, {}, (4, 5, 0, 1, 2, 3, "gpu03")),
        (SLURM + " SLURM_JOB_NAME=bash", {"per_host": 2}, (0, 2, 0, 2, 0, 1, "127.0.0.1")),
        (OPEN_MPI + MEET, {}, (3, 4, 1, 2, 1, 2, "first")),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2" + MEET, {}, (1, 2, 1, 2, 0, 1, "127.0.0.1")),
    ],
)
def test_placement(text, wishes, expected):
    got = place(Request(**wishes), variables(text))
    assert (got.rank, got.world_size, got.local_rank, got.local_size) == expected[:4]
    assert (got.node_rank, got.num_hosts, got.address) == expected[4:]


@pytest.mark.parametrize(
    ("text", "wishes", "message"),
    [
        ("", {"num_workers": 4, "per_host": 2}, "num_workers=4, devices=2"),
        ("NODE_RANK=0" + MEET, {"num_workers": 3, "num_hosts": 2}, "shared evenly"),
        (MEET, {"num_hosts": 2}, "needs NODE_RANK"),
        ("NODE_RANK=1" + MEET, {}, "NODE_RANK=1, but the job has 1 host"),
        ("NODE_RANK=0 MASTER_PORT=5", {"num_hosts": 2}, "needs MASTER_ADDR"),
        ("NODE_RANK=0 MASTER_ADDR=first", {"num_hosts": 2}, "MASTER_PORT"),
        ("NODE_RANK=0 WORLD_SIZE=8" + MEET, {"num_hosts": 2, "per_host": 2}, "devices=2.*WORLD_SIZE=8"),
        ("NODE_RANK=0 NNODES=3" + MEET, {"num_hosts": 2}, "num_nodes=2.*NNODES=3"),
        ("MASTER_PORT=http", {"per_host": 2}, "MASTER_PORT must be a whole number"),
        ("MASTER_PORT=70000", {"per_host": 2}, "MASTER_PORT must be at most 65535"),
        (TORCHRUN, {"num_workers": 4}, "num_workers=4.*WORLD_SIZE=6"),
        (TORCHRUN, {"per_host": 3}, "devices=3.*LOCAL_WORLD_SIZE=2"),
        (TORCHRUN, {"num_hosts": 3}, "num_nodes=3.*GROUP_WORLD_SIZE=2"),
        ("RANK=2 WORLD_SIZE=2" + MEET, {}, "contradict each other: RANK=2, WORLD_SIZE=2"),
        ("RANK=0", {}, "WORLD_SIZE must be set beside RANK=0"),
        (SLURM, {"num_workers": 2}, "num_workers=2.*SLURM_NTASKS=5"),
        (OPEN_MPI.replace("WORLD_RANK=3", "WORLD_RANK=2") + MEET, {}, "consecutive ranks"),
    ],
)
def test_a_contradiction_names_the_variables(text, wishes, message):
    with pytest.raises(ValueError, match=message):
        place(Request(**wishes), variables(text))


FRONT_ENDS = [(L.Trainer, DistrainStrategy), (L.Fabric, DistrainFabricStrategy)]


@pytest.mark.parametrize(("front_end", "strategy"), FRONT_ENDS)
class TestBeforeAnyWorkerStarts:
    def test_the_registered_name(self, front_end, strategy):
        built = front_end(accelerator="cpu", devices=3, strategy="distrain")
        assert type(built.strategy) is strategy
        assert isinstance(built.strategy.cluster_environment, DistrainEnvironment)
        assert built.world_size == 3

    @pytest.mark.parametrize(
        ("name", "settings"),
        [("auto", {"auto_tune": True}), ("compressed", {"gradient_compression": True}), *PRESETS.items()],
    )
    def test_the_names_for_usual_settings(self, front_end, strategy, name, settings):
        built = front_end(accelerator="cpu", devices=2, strategy=f"distrain_{name}")
        assert type(built.strategy) is strategy
        assert built.strategy.config == DistributedConfig(**settings)

    def test_num_workers_needs_no_devices(self, front_end, strategy):
        built = front_end(accelerator="cpu", strategy=strategy(num_workers=4))
        assert (built.world_size, len(built.strategy.parallel_devices)) == (4, 4)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"num_workers": 4}, "num_workers=4, devices=2"),
            ({"backend": "gpu"}, "needs CUDA devices"),
            ({"backend": "nccl"}, "needs CUDA devices"),
            ({"device_ids": [0, 1]}, "the job runs on the CPU"),
        ],
    )
    def test_refusals(self, front_end, strategy, settings, message):
        with pytest.raises(ValueError, match=message):
            front_end(accelerator="cpu", devices=2, strategy=strategy(**settings))

    @pytest.mark.skipif(torch.distributed.is_mpi_available(), reason="this torch has MPI")
    def test_a_backend_that_torch_lacks(self, front_end, strategy):
        with pytest.raises(ValueError, match="needs MPI, which this build of torch"):
            front_end(accelerator="cpu", strategy=strategy(backend="mpi"))

    @pytest.mark.parametrize("as_on_ray", [False, True])
    def test_an_environment_plugin_supplies_the_ranks(self, front_end, strategy, as_on_ray, monkeypatch):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2" if as_on_ray else "")
        answers = {"world_size": 4, "global_rank": 3, "local_rank": 1, "node_rank": 1, "detect": True}
        members = {name: (lambda _, answer=answer: answer) for name, answer in answers.items()}
        members |= {"creates_processes_externally": True, "main_address": "first", "main_port": 9}
        plugin = type("Scheduler", (ClusterEnvironment,), members | {"set_world_size": id, "set_global_rank": id})()
        built = front_end(accelerator="cpu", num_nodes=1 if as_on_ray else 2, strategy=strategy(), plugins=[plugin])
        assert (built.global_rank, built.local_rank, built.world_size) == (3, 1, 4)
        assert (built.strategy.num_nodes, built.strategy.num_processes) == (2, 2)
        assert built.strategy.cluster_environment.main_address == "first"


def test_device_ids_choose_the_devices_and_their_number():
    config = DistributedConfig(device_ids=[3, 1])
    placement = place(devices.shape_request(config, "cuda", None, 4, None), {})
    assert devices.host_devices(config, placement, "cuda", 4) == [torch.device("cuda:3"), torch.device("cuda:1")]
    with pytest.raises(ValueError, match="needs cuda:3, but only 2"):
        devices.host_devices(config, placement, "cuda", 2)
    with pytest.raises(ValueError, match="but devices=3"):
        devices.shape_request(config, "cuda", 3, 4, None)


@pytest.mark.parametrize("sizes", [(2, 1), (1, 3), (1, 1, 2)])
def test_hosts_of_unequal_size_need_no_count_from_the_launcher(sizes):
    for host, size in enumerate(sizes):
        text = f"RANK={sum(sizes[:host])} LOCAL_RANK=0 WORLD_SIZE={sum(sizes)} LOCAL_WORLD_SIZE={size} NODE_RANK={host}"
        assert place(Request(), variables(text + MEET)).num_hosts > host
        assert place(Request(num_hosts=len(sizes)), variables(text + MEET)).num_hosts == len(sizes)
        with pytest.raises(ValueError, match="num_nodes=5, but the job was started with"):
            place(Request(num_hosts=5), variables(text + MEET))


def test_a_worker_takes_the_gpu_that_ray_has_given_it(monkeypatch):
    placement = Placement(rank=1, world_size=2, local_rank=1, local_size=2, started_by="RayLightningEnvironment")
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cuda:2")
    monkeypatch.setitem(sys.modules, "ray.train", None)
    assert devices.host_devices(DistributedConfig(), placement, "cuda", 4)[1] == torch.device("cuda:2")


def test_more_workers_than_gpus():
    with pytest.raises(ValueError, match="3 workers on this host needs cuda:2"):
        devices.host_devices(DistributedConfig(), Placement(world_size=3, local_size=3), "cuda", 2)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize(("address", "expected"), [("10.0.0.1", socket.AF_INET), ("127.0.1.1", socket.AF_INET6)])
def test_the_first_host_also_listens_on_ipv6_unless_its_name_leads_others_to_ipv4(address, expected, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(socket.AF_INET, (address, 0))])
    monkeypatch.setattr(socket, "create_server", lambda place, family, **_: family)
    assert network.listen("first", 1234) == expected
