import pytest

from lightning_distrain import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership import private_network, routes
from lightning_distrain.membership.elastic import admission
from lightning_distrain.membership.elastic.view import Member, View
from lightning_distrain.membership.placement import Placement, Request, place
from lightning_distrain.tunnel import tokens

OPEN = {"NNODES": "2:8", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}


def member(slot, host):
    return Member(f"{slot} on {host}", slot, host, "", 0)


def admitted(requests, most_workers=64, most_hosts=8):
    view = View(1, (member(0, 0),), 1)
    return admission.choose([member(*each) for each in requests], view, 2, most_workers, most_hosts)


def test_a_slot_is_given_once():
    assert admitted([(1, 7), (1, 8), (0, 9)]) == [member(1, 7)]


def test_a_lost_founder_is_replaced_even_if_the_data_cannot_be_dealt_anew():
    assert admitted([(5000, 7), (1, 8)], most_workers=0) == [member(1, 8)]


def test_a_job_grows_to_its_limits_and_no_further():
    assert admitted([(5000, 7), (5001, 7), (5002, 8)], most_hosts=2) == [member(5000, 7), member(5001, 7)]
    assert admitted([(5000, 7), (5001, 7)], most_workers=2) == [member(5000, 7)]


@pytest.mark.parametrize(
    ("variables", "request_", "cause"),
    [
        ({"NNODES": "3:2"}, Request(), "MAX in NNODES"),
        ({"NNODES": "0:2"}, Request(), "MIN in NNODES"),
        ({"NNODES": "2:"}, Request(), "MAX in NNODES"),
        ({"NNODES": "2:1000"}, Request(), "MAX in NNODES"),
        ({"MASTER_PORT": ""}, Request(), "needs MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, Request(), "needs no launcher"),
        ({}, Request(num_workers=4), "leave num_workers and num_nodes out"),
    ],
)
def test_a_range_that_cannot_work_is_refused(variables, request_, cause):
    with pytest.raises(ConfigurationError, match=cause):
        place(request_, OPEN | variables)


def test_a_range_turns_recovery_on(monkeypatch):
    monkeypatch.setenv("NNODES", "2:8")
    assert DistributedConfig(recovery={"max_restarts": 1}).min_workers == 1
    assert DistributedConfig(min_workers=2).min_workers == 2


@pytest.mark.parametrize("address", ["203.0.113.7", "2001:db8::7"])
def test_a_public_address_needs_a_token_or_a_trusted_network(monkeypatch, address):
    """Only the address is looked at. Nothing is sent to it."""
    placement = Placement(world_size=2, num_hosts=2, address=address)
    with pytest.raises(ConfigurationError, match=r"public address.*distrain token"):
        routes.check(placement)
    with monkeypatch.context() as trusting:
        trusting.setenv(private_network.VARIABLE, "203.0.113.0/24, 2001:db8::/32")
        routes.check(placement)
    monkeypatch.setenv(tokens.VARIABLE, tokens.new())
    routes.check(placement)


def test_a_token_is_refused_where_torchruns_store_would_stay_open(monkeypatch):
    monkeypatch.setenv(tokens.VARIABLE, tokens.new())
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(ConfigurationError, match="under torchrun"):
        routes.check(Placement(world_size=2, num_hosts=2, address="10.0.0.1"))
