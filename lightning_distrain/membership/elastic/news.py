"""Puts a change of the members into words that name their hosts."""

from collections.abc import Mapping

from lightning_distrain.membership import routes
from lightning_distrain.membership.elastic.view import Loss, Member, View

_WORDS = {Loss.CUT_OFF: "is cut off", Loss.FROZEN: "is frozen", Loss.DEAD: "has ended", Loss.EVICTED: "was evicted"}


def describe_losses(before: View, losses: Mapping[str, int]) -> str:
    """Name the lost workers. On several hosts, name their hosts too, and where one was last reached."""

    def describe(rank: int, member: Member) -> str:
        loss, where = Loss(losses[member.id]), f" on {member.host_name}" * has_hosts
        return f"worker {rank}{where} {_WORDS[loss]}" + (f" ({_place_of(member)})" if loss is Loss.CUT_OFF else "")

    has_hosts = len({member.host_name for member in before.members}) > 1
    return ", ".join(describe(rank, each) for rank, each in enumerate(before.members) if each.id in losses)


def describe_change(before: View, view: View, losses: str) -> str:
    if losses:
        return losses[0].upper() + losses[1:]
    joined = [member.host_name for member in view.members if member.id not in before.ids]
    has_hosts = len({member.host_name for member in view.members}) > 1
    who = "A worker has" if len(joined) == 1 else f"{len(joined)} workers have"
    return f"{who} joined" + f" from {', '.join(dict.fromkeys(joined))}" * has_hosts


def _place_of(member: Member) -> str:
    return f"no answer from {routes.current().describe(member.address, member.port)}"
