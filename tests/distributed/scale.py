"""What a rank costs in jobs of 4, 16 and 32 ranks, two to a host. It needs root and iproute2.

    PYTHONPATH=tests python tests/distributed/scale.py

A pair of figures is a leader's and then its neighbour's, each the largest among the hosts.
"""

from support.hosts import make_hosts, measure_costs
from support.ranks import run_ranks


def row(ranks):
    with make_hosts(*(rank // 2 for rank in range(ranks))) as hosts:
        costs = run_ranks(ranks, measure_costs, prepare=hosts)
    assert len({each.checksum for each in costs}) == 1

    def most(field, among=costs):
        return max(getattr(each, field) for each in among)

    def pair(field):
        return f"{most(field, costs[::2])}, {most(field, costs[1::2])}"

    cells = [ranks, pair("threads"), pair("transport_threads"), pair("descriptors")]
    cells += [f"{most('ring_bytes') / 2**20:.1f}", f"{most('arrays_sent'):.2f}"]
    return "| " + " | ".join(map(str, cells)) + " |"


if __name__ == "__main__":
    print(
        "| Ranks | Threads | Of the transport | Descriptors | Rings, MiB | Arrays sent by a host |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for count in (4, 16, 32):
        print(row(count), flush=True)
