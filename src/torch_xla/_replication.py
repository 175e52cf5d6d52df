"""Which ranks the `xm` collectives span: the whole job, unless the program has opted out."""

from torch_pjrt import ranks

_opted_out: set[int] = set()


def turn(on: bool) -> None:
    (_opted_out.discard if on else _opted_out.add)(ranks.rank())


def replicas() -> range:
    rank = ranks.rank()
    return range(rank, rank + 1) if rank in _opted_out else range(ranks.world_size())
