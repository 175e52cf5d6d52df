"""A plugin that is not the CPU's: what it is told, and what becomes of its errors."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import test_collectives
import test_ddp
import torch
import torch.distributed as dist
from support import FULL, ROOT, counter, full_only, ranks, run_command, same
from support.abacus import logged
from support.fresh import run_fresh
from support.ranks import run_ranks
from support.values import everyone, mine

import torch_pjrt
from torch_pjrt import _C
from torch_pjrt.plugins import discovery
from torch_xla.experimental import plugins

NOT_FOUND, DEADLINE_EXCEEDED = 5, 4


def log_apart(rank):
    os.environ["ABACUS_LOG"] += str(rank)


def fields(message):
    """A protobuf message's varints and byte strings, as lists by field number."""
    found, stream = {}, iter(message)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + 128 * varint(next(stream))

    for first in stream:
        number, kind = divmod(varint(first), 8)
        value = varint(next(stream))
        found.setdefault(number, []).append(
            bytes(next(stream) for _ in range(value)) if kind == 2 else value
        )
    return found


def overrides_of(options):
    return {fields(entry)[1][0].decode(): fields(fields(entry)[2][0]) for entry in options[7]}


def compute():
    same(torch.arange(3.0).to("xla") * 2, torch.arange(3.0) * 2)


def first_error():
    with pytest.raises((RuntimeError, ValueError)) as caught:
        compute()
    return str(caught.value)


def run_tests(environment, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    assert " passed" in run_command(command, environment, timeout=3000).stdout


@pytest.mark.timeout(3000)
def test_it_runs_the_training_tests(abacus):
    chosen = [] if FULL else ["-k", "adamw and not loop or network or transformer or checkpoint"]
    run_tests(abacus, ROOT / "tests/test_training.py", *chosen)


@pytest.mark.timeout(3000)
def test_the_op_tests_pass_without_the_cpu_kernels():
    variables = {"TORCH_PJRT_CPU_KERNELS": "0", "TORCH_PJRT_TEST_FULL": "0"}
    those_with_kernels = ["-k", "norm or attention or adaptive or channels_last"]
    more = [ROOT / "tests/conformance/test_op_db.py"] if FULL else those_with_kernels
    run_tests(variables, ROOT / "tests/test_ops.py", *more)


def start_like_cuda():
    compute()
    assert _C.device_description()["platform"] == "abacus"
    assert "XLA_FLAGS" not in os.environ
    return logged("option"), logged("variable"), fields(bytes.fromhex(logged("compiled")[-1]))


def test_cudas_options_reach_the_plugin_with_their_types(use):
    use(PJRT_DEVICE="cuda", TORCH_PJRT_CLIENT_OPTIONS="allocator=bfc,memory_fraction=0.5")
    client, variables, compilation = run_fresh(start_like_cuda)
    assert client == ["allocator bfc", "memory_fraction 0.500000", "preallocate false"]
    flags = next(each for each in variables if each.startswith("XLA_FLAGS")).split()
    assert "--xla_gpu_enable_nccl_comm_splitting=false" in flags
    assert "--xla_backend_extra_options=-nvptx-prec-divf32=2" in flags
    build = fields(compilation[3][0])
    # No ordinal, one replica and one partition; and no debug_options, which replace all defaults.
    assert (build[1], build[4], build[5], 3 in build) == ([2**64 - 1], [1], [1], False)
    assert overrides_of(compilation)["xla_gpu_shard_autotuning"] == {2: [0]}


def test_a_default_compile_option_that_the_plugin_lacks_is_left_out(use):
    use(PJRT_DEVICE="CUDA", ABACUS_FAULT="fewer_options")
    kept = overrides_of(run_fresh(start_like_cuda)[2])
    assert {"xla_gpu_shard_autotuning", "xla_allow_excess_precision"} <= set(kept)
    assert "xla_gpu_enable_fast_min_max" not in kept


def meet_and_reduce():
    x = mine()
    dist.all_reduce(x)
    same(x, everyone().sum(0))
    assert (counter("TransfersThroughHost"), torch.xla.device_count()) == (1, 1)
    return logged("option"), logged("missed"), logged("got")


def test_processes_find_each_other_through_the_jobs_store(use):
    use(PJRT_DEVICE="CUDA")
    for rank, (options, missed, got) in enumerate(run_ranks(2, meet_and_reduce, prepare=log_apart)):
        assert {f"node_id {rank}", "num_nodes 2", f"visible_devices [{rank}]"} <= set(options)
        assert missed == [f"topology/{rank} {NOT_FOUND}"]
        assert got == [f"topology/{node} 00ff0{node}" for node in (rank, 0, 1)]


def start_alone():
    return (first_error(), logged("missed")[-1]) if os.environ["RANK"] == "0" else None


def test_a_rank_that_never_starts_is_a_timeout(use):
    use(PJRT_DEVICE="CUDA", ABACUS_FAULT="impatient")
    (error, missed), _ = run_ranks(2, start_alone, backend=None, prepare=log_apart)
    assert "no rank set key 'topology/1' within 200 ms" in error
    assert missed == f"topology/1 {DEADLINE_EXCEEDED}"


def start_as_registered():
    path = os.environ.pop("PJRT_LIBRARY_PATH")

    class Coordinated(plugins.DevicePlugin):
        def library_path(self):
            return path

        def client_create_options(self):
            return {"node_id": int(os.environ["RANK"]), "num_nodes": 2}

        def requires_xla_coordinator(self):
            return True

    plugins.register_plugin("beads", Coordinated())
    compute()
    return len(logged("got"))


def test_a_registered_plugin_gets_the_store_for_its_coordinator(use):
    use(PJRT_DEVICE="BEADS")
    assert run_ranks(2, start_as_registered, backend=None, prepare=log_apart) == [3, 3]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ABACUS_FAULT": "older"}, "has API version 0.12, expected 0.41 or a later 0.x"),
        ({"ABACUS_FAULT": "newer"}, "has API version 1."),
        ({"ABACUS_FAULT": "no_compiler"}, "does not provide PJRT_Client_Compile"),
        ({"TORCH_PJRT_CLIENT_OPTIONS": "num_nodes=many"}, "unexpected option or type: num_nodes"),
        ({"TORCH_PJRT_CLIENT_OPTIONS": "rods=3", "PJRT_DEVICE": "CUDA"}, "Set PJRT_DEVICE=CPU"),
    ],
)
def test_a_plugin_that_cannot_start_is_a_clear_error(use, abacus, variables, message):
    use(CUDA_VISIBLE_DEVICES="", **variables)
    error = run_fresh(first_error)
    assert message in error
    assert abacus["PJRT_LIBRARY_PATH"] in error


def copy_with_a_short_table():
    x = torch.ones(2).to("xla:1") + 1
    with pytest.raises(
        RuntimeError, match=r"does not provide PJRT_(Device_Default|Buffer_CopyTo)Memory"
    ):
        x.to("xla:0")
    assert x.tolist() == [2, 2]


def test_an_entry_point_past_the_end_of_the_table_is_not_called(use):
    use(ABACUS_FAULT="short_table", ABACUS_DEVICES="2")
    run_fresh(copy_with_a_short_table)


def fail_and_go_on():
    kept = torch.ones(2).to("xla")
    faults = {
        "full": (torch.OutOfMemoryError, "no beads are left"),
        "broken": (RuntimeError, "a rod has snapped .from PJRT_LoadedExecutable_Execute"),
    }
    for fault, (kind, message) in faults.items():
        os.environ["ABACUS_FAULT"] = fault
        with pytest.raises(kind, match=message):
            (kept + 1).cpu()
    del os.environ["ABACUS_FAULT"]
    assert (kept + 1).tolist() == [2, 2]
    assert logged("freed") == ["no beads are left", "a rod has snapped"]


def test_its_errors_keep_their_kind_and_are_freed(use):
    run_fresh(fail_and_go_on)


def start_like_a_tpu():
    for make in (lambda: torch.ones(1).cdouble().to("xla"), torch.ones(1, device="xla").cdouble):
        with pytest.raises(
            TypeError, match="does not support dtype complex128 on platform 'abacus'"
        ):
            make()
    compute()
    assert "TPU_SKIP_MDS_QUERY 1" in logged("variable")


def test_a_dtype_that_the_plugin_lacks_is_refused_at_the_call(use, abacus):
    use(PJRT_DEVICE="TPU", TPU_LIBRARY_PATH=abacus["PJRT_LIBRARY_PATH"])
    run_fresh(start_like_a_tpu)


def reduce_in_a_subgroup():
    group, x = dist.new_group([1, 2]), mine()
    if dist.get_rank() != 0:
        dist.all_reduce(x, group=group)
        same(x, everyone()[1:].sum(0))
    dist.barrier()
    torch_pjrt.wait()
    assert (counter("NativeCollectives"), counter("TransfersThroughHost")) == (2, 0)
    builds = [fields(fields(bytes.fromhex(each))[3][0]) for each in logged("compiled")]
    return [fields(build[9][0]) for build in builds if build[4] != [1]]


def test_its_own_collectives_are_compiled_for_the_members_devices_only(use, monkeypatch):
    use(ABACUS_DEVICES="3")
    monkeypatch.setattr(ranks, "as_threads", True)
    (assignment,) = run_ranks(3, reduce_in_a_subgroup)[0]
    assert (assignment[1], assignment[2], fields(assignment[3][0])) == ([2], [1], {1: [b"\1\2"]})


def test_without_collectives_between_processes_they_go_through_the_host(use):
    test_collectives.test_rooted_and_uneven_forms(device="xla")
    test_collectives.test_messages_match_by_tag_and_order(device="xla")
    test_ddp.test_training_matches_gloo("plain")


@full_only
def test_the_real_cuda_plugin_says_that_there_is_no_gpu(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path]
    run_command([*pip, "jax-cuda13-pjrt"])
    code = "import sys, torch\ntry: torch.ones(1, device='xla')\nexcept RuntimeError as e: print(e)"
    variables = {"PYTHONPATH": str(tmp_path), "PJRT_DEVICE": "CUDA", "CUDA_VISIBLE_DEVICES": ""}
    said = run_command([sys.executable, "-c", code], variables).stdout
    assert "xla_cuda_plugin.so could not start" in said
    assert "No NVIDIA GPU is visible on this host" in said


def test_the_ffi_structs_lie_as_in_xlas_header():
    headers = Path(importlib.util.find_spec("jaxlib").origin), Path(discovery.library("CPU"))
    flags = [f"-I{path.parent / 'include'}" for path in headers]
    source = Path(__file__).with_name("ffi_layout.cpp")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}"]
    run_command([*compiler, *flags, source])
