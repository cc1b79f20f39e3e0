"""Workers that torchrun starts again never take a former start's keys, whichever of them comes first."""

import torch.distributed as dist

from lightning_distrain.membership.attempts import Ticket, latest


def test_each_start_waits_for_its_own_worker_0():
    store, names = dist.HashStore(), set()
    for _ in range(3):
        early = Ticket(store, is_first_worker=False)
        assert early.attempt() is None
        names.add(name := (first := Ticket(store, is_first_worker=True)).attempt())
        late = Ticket(store, is_first_worker=False)
        assert (early.attempt(), late.attempt()) == (name, None)
        assert Ticket(store, True, earlier=first).attempt() == late.attempt() == latest(store)[0] == name
    assert len(names) == 3
