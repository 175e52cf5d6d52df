"""Which ranks the `xm` collectives span: the whole job, unless the program has opted out."""

from torch_pjrt import ranks

is_on = True


def replicas() -> range:
    return range(ranks.world_size()) if is_on else range(ranks.rank(), ranks.rank() + 1)
