"""Hosts made of network namespaces, on one switch that is in a namespace too."""

import contextlib
import ctypes
import dataclasses
import os
import re
import subprocess
import time
import uuid
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

CLONE_NEWNET = 0x40000000


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@dataclasses.dataclass
class Hosts:
    name: str
    #: Each rank's host.
    layout: tuple[int, ...]

    def __call__(self, rank):
        """Moves this process to the rank's host."""
        with open(f"/run/netns/{self.name}-{self.layout[rank]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"

    def unplug(self, host):
        ip(f"-n {self.name} link set port{host} nomaster")


@contextlib.contextmanager
def make_hosts(*layout):
    name = f"torch-pjrt-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as cleanup:

        def add_namespace(namespace):
            ip(f"netns add {namespace}")
            cleanup.callback(ip, f"netns delete {namespace}")

        add_namespace(name)
        ip(f"-n {name} link add switch up type bridge")
        for host in set(layout):
            own = f"{name}-{host}"
            add_namespace(own)
            ip(f"link add wire netns {own} type veth peer name port{host} netns {name}")
            ip(f"-n {name} link set port{host} master switch up")
            ip(f"-n {own} address add 10.77.0.{host + 1}/24 dev wire")
            ip(f"-n {own} link set wire up")
            ip(f"-n {own} link set lo up")
        yield Hosts(name, layout)


@dataclasses.dataclass
class Costs:
    """What a rank has, and what an all-reduce of 4 MiB takes."""

    threads: int
    transport_threads: int
    descriptors: int
    sockets: int
    ring_bytes: int
    #: The bytes that leave its host, headers included, as a multiple of the array's.
    arrays_sent: float
    seconds: float
    checksum: int


def _bytes_sent():
    (line,) = (row for row in Path("/proc/net/dev").read_text().splitlines() if "wire:" in row)
    return int(line.split(":")[1].split()[8])


def measure_costs(repeats=3):
    def array_of(rank):
        return torch.randn(1 << 20, generator=torch.manual_seed(rank))

    array = array_of(dist.get_rank()).to("xla")
    sums = [array.clone() for _ in range(repeats + 1)]
    dist.all_reduce(sums[0])
    dist.barrier()
    before, start = _bytes_sent(), time.perf_counter()
    for each in sums[1:]:
        dist.all_reduce(each)
    dist.barrier()
    sent, seconds = _bytes_sent() - before, time.perf_counter() - start
    result = sums[0].cpu()
    assert all(torch.equal(each.cpu(), result) for each in sums)
    torch.testing.assert_close(result, sum(map(array_of, range(dist.get_world_size()))))
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    rings = re.findall(r"(\w+)-(\w+) .*memfd:torch-pjrt", Path("/proc/self/maps").read_text())
    descriptors = list(Path("/proc/self/fd").iterdir())
    costs = Costs(
        len(names),
        sum(bool(re.search("gloo|courier|messenger|transport", name)) for name in names),
        len(descriptors),
        sum(each.is_socket() for each in descriptors),
        sum(int(end, 16) - int(begin, 16) for begin, end in rings),
        sent / repeats / result.nbytes,
        seconds / repeats,
        zlib.crc32(result.numpy()),
    )
    dist.barrier()
    return costs
