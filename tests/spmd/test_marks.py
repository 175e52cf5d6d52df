"""The mode, meshes, marks, shards, manual regions and loaders."""

import copy
import random

import pytest
import torch
from fuzz.generator import generate
from fuzz.judge import judge
from fuzz.program import Program, defined_by
from meshes import (
    FOUR,
    counting,
    gathers,
    grid,
    line,
    marked,
    on_four_devices,
    shard_shape,
    spec_of,
)
from support import FULL, address, compilations, counter, executions, same, settle
from support.fresh import in_fresh_process, run_fresh
from support.ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_module
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_pjrt
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla import _XLAC
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.custom_kernel import _shard_map
from torch_xla.experimental.scan import scan


@in_fresh_process(CPU_NUM_DEVICES="4")
def test_the_mode_may_begin_after_the_device_was_used():
    torch.manual_seed(1)
    computed, pending = counting(8, 2).to("xla") + 1, torch.rand(8, 2, device="xla")
    torch_xla.sync()
    pending = pending * 0 + computed
    with pytest.raises(RuntimeError, match="use_spmd"):
        xs.mark_sharding(computed, line(), ("fsdp", None))
    xr.use_spmd()
    assert xr.is_spmd()
    assert (xr.world_size(), xr.global_device_count(), torch_xla.device_count()) == (1, 1, 1)
    assert xr.global_runtime_device_count() == len(xr.global_runtime_device_attributes()) == 4
    xs.mark_sharding(computed, line(), ("fsdp", None))
    same(computed + pending, 2 * counting(8, 2) + 2)
    assert shard_shape(computed) == (2, 2)
    assert counter("ExecuteReplicated") == 1
    with pytest.raises(NotImplementedError, match="SPMD"):
        torch_xla.launch(print)
    with pytest.warns(UserWarning, match="auto-sharding"):
        xr.use_spmd(auto=True)
    assert _XLAC._xla_get_auto_sharding()


@on_ranks(2, backend=None)
def test_several_processes_are_pointed_to_fully_shard():
    with pytest.raises(NotImplementedError, match="fully_shard"):
        xr.use_spmd()
    assert not xr.is_spmd()


@in_fresh_process(XLA_USE_SPMD="1", CPU_NUM_DEVICES="1")
def test_on_one_device_everything_is_replicated():
    tensor = marked(counting(4, 2), line(), "fsdp", None)
    assert spec_of(tensor) == "{replicated}"
    local = xs.enable_manual_sharding(tensor, ("fsdp", None), mesh=line())
    same(xs.disable_manual_sharding(-local, ("fsdp", None), (4, 2), mesh=line()), -counting(4, 2))


@on_four_devices
def test_meshes_and_specs():
    for spec, text in {
        (0, 1): "{devices=[2,2]0,1,2,3}",
        ("model", "data"): "{devices=[2,2]0,2,1,3}",
        ((1, 0), None): "{devices=[4,1]0,2,1,3}",
        (None, 1): "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}",
        (None, None): "{replicated}",
    }.items():
        assert spec_of(marked(counting(4, 4), grid(), *spec)) == text
    shuffled = xs.Mesh([3, 1, 0, 2], (4,))
    assert spec_of(marked(counting(4), shuffled, 0)) == "{devices=[4]3,1,0,2}"
    same(marked(counting(4), shuffled, 0) + marked(counting(4), line(), 0), 2 * counting(4))
    assert str(xs.Mesh.from_str(str(grid()))) == str(grid())
    assert xs.Mesh.from_str("{") is None
    assert (grid().shape(), grid().get_axis_name_idx("model")) == ({"data": 2, "model": 2}, 1)
    assert xs.HybridMesh(ici_mesh_shape=(2, 2)).get_logical_mesh().tolist() == [[0, 1], [2, 3]]
    assert spec_of(torch.ones(2).to("xla")) == ""
    table = xs.debugging.visualize_tensor_sharding(marked(counting(4, 4), grid(), None, 1))
    assert [str(*column.cells) for column in table.columns] == ["CPU [0, 2]", "CPU [1, 3]"]

    tensor = counting(4, 4).to("xla")
    for error, mistake in [
        (AssertionError, lambda: xs.Mesh([0, 1], (2,))),
        (AssertionError, lambda: xs.Mesh(range(4), (3,))),
        (AssertionError, lambda: xs.Mesh(range(4), (2, 2), ("a", "a"))),
        (ValueError, lambda: xs.HybridMesh(ici_mesh_shape=(2,), dcn_mesh_shape=(2,))),
        (AssertionError, lambda: xs.mark_sharding(tensor, grid(), (0,))),
        (AssertionError, lambda: xs.mark_sharding(tensor, grid(), (0, "data"))),
        (AssertionError, lambda: xs.mark_sharding(tensor, grid(), (0, 2))),
        (ValueError, lambda: xs.mark_sharding(tensor, grid(), ("fsdp", None))),
        (RuntimeError, lambda: xs.mark_sharding(counting(4, 4), grid(), (0, 1))),
        (ValueError, lambda: xs.enable_manual_sharding(tensor, (0, 1))),
    ]:
        with pytest.raises(error, match="expected"):
            mistake()
    same(tensor, counting(4, 4))


@on_four_devices
def test_a_mark_lasts_until_it_is_replaced_or_cleared():
    expected, tensor = counting(8, 4), marked(counting(8, 4), grid(), "data", None)
    rows = spec_of(tensor)
    for change in (lambda t: t.mul_(2), lambda t: t[1:3].neg_(), lambda t: t.copy_(t.flip(0))):
        change(tensor), change(expected)
        assert (spec_of(tensor), shard_shape(tensor)) == (rows, (4, 4))
    for twin in (tensor.clone(), copy.deepcopy(tensor)):
        assert shard_shape(twin) == (4, 4)
    settle()
    xs.annotate_custom_sharding(tensor, line(), (None, "fsdp"))
    assert (shard_shape(tensor), executions()) == ((8, 1), 1)
    assert shard_shape(tensor.T) == (1, 8)
    assert xs.clear_sharding(tensor) is tensor
    assert (spec_of(tensor), shard_shape(tensor)) == ("", (8, 4))
    same(tensor, expected)


@on_four_devices
def test_shards_are_read_and_written():
    whole = counting(5, 2)
    wrapper = xs.mark_sharding(whole.to("xla"), line(), ("fsdp", None))
    shards = wrapper.local_shards
    assert [shard.indices[0] for shard in shards] == [
        slice(*r, 1) for r in [(0, 2), (2, 4), (4, 5), (5, 5)]
    ]
    same(torch.cat([shard.data for shard in shards]), F.pad(whole, (0, 0, 0, 3)))
    for shard in shards:
        shard.unpadded_data = -shard.unpadded_data
    wrapper.load_local_shards_(shards[::-1])
    same(wrapper.global_tensor, -whole)
    with pytest.raises(RuntimeError, match="expected 4 padded shards"):
        wrapper.load_local_shards_(shards[1:])
    sharding = line().get_op_sharding(("fsdp", None))
    same(_XLAC._global_tensor_from_cpu_shards([s.data for s in shards], sharding, (5, 2)), -whole)

    assert isinstance(wrapper + 1, xs.XLAShardedTensor)
    assert type(wrapper.cpu()) is torch.Tensor
    assert (wrapper.placements, wrapper.sharding_type) == ((Shard(0),), xs.ShardingType.TILED)
    wrapper.redistribute(grid(), [Replicate(), Shard(1)])
    assert wrapper.sharding_type == xs.ShardingType.PARTIAL
    assert [shard.replica_id for shard in wrapper.local_shards] == [0, 0, 1, 1]


@on_four_devices
def test_dtensors_calls_mark():
    def partition(_name, module, mesh):
        for name, parameter in module.named_parameters(recurse=False):
            divided = torch.distributed.tensor.distribute_tensor(parameter, mesh, [Shard(0)])
            module.register_parameter(name, nn.Parameter(divided))

    reference, batch = nn.Linear(4, 8), torch.randn(3, 4)
    model = distribute_module(copy.deepcopy(reference), DeviceMesh("xla", range(4)), partition)
    for each, device in ((model, "xla"), (reference, "cpu")):
        each(batch.to(device)).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    same(model.weight, reference.weight)
    assert shard_shape(model.weight) == shard_shape(model.weight.grad) == (2, 4)


@on_four_devices
def test_leading_axes_stay_divided():
    """A merged axis would be gathered, and the results would still be right."""
    weight, index = torch.randn(16, 16), torch.tensor([0, 2])

    def written(x):
        x = x.clone()
        x[1:3].neg_()
        return x

    cases = {
        "linear": lambda x: F.linear(x, weight.to(x.device)),
        "matmul": lambda x: x @ x.mT,
        "slice": lambda x: x[1:3, :, 2:5] * 2,
        "write": written,
        "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        "layer_norm": lambda x: F.layer_norm(x, (16,)),
        "checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        "heads": lambda x: x.transpose(1, 2).flatten(2).sin(),
        "index_select": lambda x: x.index_select(0, index.to(x.device)),
    }
    for name, function in cases.items():

        def differentiated(x, function=function):
            result = function(x * 2).sin()
            return result, *torch.autograd.grad(result.square().sum(), x)

        whole = torch.randn(4, 8, 6, 16, requires_grad=True)
        given = marked(whole, line(), None, "fsdp", None, None)
        results, gathered = gathers(lambda f=differentiated, x=given: f(x))
        assert (gathered, shard_shape(results[1])) == ([], (4, 2, 6, 16)), (name, gathered)
        same(results, differentiated(whole), rtol=1e-3, atol=1e-3)


@on_four_devices
def test_random_numbers_are_made_by_shard_and_do_not_depend_on_the_division():
    results = []
    for spec in [(None, None), (None, "fsdp")]:
        torch.manual_seed(1)
        given = marked(torch.ones(512, 1024), line(), *spec)
        settle()
        torch.xla.reset_peak_memory_stats()
        before = torch.xla.memory_allocated()
        results.append(F.dropout(given))
        settle()
    assert torch.xla.max_memory_allocated() - before < given.nbytes
    same(*results)


@on_four_devices
def test_explain_names_gathers_and_replicated_arrays():
    given = marked(torch.randn(1024, 512), line(), "fsdp", None)
    with torch_pjrt.explain(quiet=True) as explanation:
        whole = given.sin()
        xs.mark_sharding(whole, line(), (None, None))
        whole = whole.cos()
        torch_xla.sync()
    for kind in ("gathered", "replicated"):
        (finding,) = [each for each in explanation.findings if each.kind == kind]
        assert ("[1024, 512]" in finding.message, finding.file) == (True, __file__), finding


@on_four_devices
def test_a_steady_step_donates_and_compiles_nothing():
    weight = marked(torch.randn(64, 8, requires_grad=True), line(), "fsdp", None)
    optimizer = torch.optim.AdamW([weight])
    for _ in range(5):
        settle()
        optimizer.zero_grad()
        (weight @ marked(torch.randn(8, 8), line(), None, "fsdp")).sin().sum().backward()
        optimizer.step()
        torch_xla.sync(wait=True)
        place, counts = address(weight), (compilations(), executions())
    weight.detach().add_(1)
    assert (address(weight), counts) == (place, (0, 1))
    assert shard_shape(optimizer.state[weight]["exp_avg"]) == (16, 8)


@on_four_devices
def test_errors_and_collectives_of_one_rank():
    table = marked(counting(8, 4), line(), "fsdp", None)
    with pytest.raises(IndexError):
        F.embedding(marked(torch.tensor([0, 1, 2, 9]), line(), "fsdp"), table).cpu()
    spoiled = marked(torch.tensor([1, torch.nan, 0, 2]), line(), "fsdp")
    assert all(spoiled.min().isnan() & spoiled.max().isnan() for _ in range(20))
    same(xm.all_reduce(xm.REDUCE_SUM, table * 2), 2 * counting(8, 4))
    with pytest.warns(UserWarning, match="no xla lowering"):
        same((table[:4] / 50).matrix_exp(), (counting(4, 4) / 50).matrix_exp())


@on_four_devices
def test_scatters_leave_out_the_padding_of_uneven_shards():
    for shape, spec in [((5,), (0,)), ((1, 6), (0, None)), ((3, 5), (None, 1)), ((3, 5), (0, 1))]:
        indices = torch.randint(7, shape)
        results = [
            torch.zeros(*shape[:-1], 7, device=given.device).scatter_add(-1, given, given + 1.0)
            for given in (marked(indices, grid(), *spec), indices)
        ]
        same(*results)
    rows, twice = counting(2, 4, 2), torch.tensor([1, 1])
    ours = marked(rows, xs.Mesh([3, 0, 1, 2], (2, 2)), 0, None, 1)[:1]
    same(
        torch.zeros_like(ours).index_add(2, twice.to("xla"), ours),
        (0 * rows[:1]).index_add(2, twice, rows[:1]),
    )


@on_four_devices
def test_convolutions_divide_their_samples_and_are_right_however_they_are_marked():
    def convolved(x, weight):
        result = F.conv2d(x, weight, padding=1)
        return result, *torch.autograd.grad(result.sin().sum(), (x, weight))

    x, weight = (torch.randn(s, requires_grad=True) for s in [(4, 2, 6, 8), (4, 2, 3, 3)])
    ours = marked(x, line(), "fsdp", None, None, None), weight.detach().to("xla").requires_grad_()
    results, gathered = gathers(lambda: convolved(*ours))
    assert (gathered, shard_shape(results[1])) == ([], (1, 2, 6, 8))
    for seed in range(12):
        ours = [each.detach().to("xla").requires_grad_() for each in (x, weight)]
        _mark_at_random(ours[0], seed), _mark_at_random(ours[1], seed + 99)
        same(convolved(*ours), convolved(x, weight), rtol=1e-4, atol=1e-4)


@pytest.mark.xfail(strict=True, reason="the partitioner moves some shards by adding them to zeros")
@on_four_devices
def test_a_negative_zero_survives_being_divided_anew():
    zeros = marked(-torch.zeros(1, 154), grid(), 0, 1)
    ones = marked(torch.ones(1, 154), xs.Mesh([3, 0, 2, 1], (4,)), None, 0)
    same(ones / zeros, torch.full((1, 154), -torch.inf))


@on_four_devices
def test_manual_regions():
    whole = counting(10, 2).requires_grad_()
    given = marked(whole, grid(), None, None)
    local = xs.enable_manual_sharding(given, ("data", None), mesh=grid()).global_tensor
    result = xs.disable_manual_sharding(local.cumsum(0), ("data", None), (10, 2), mesh=grid())
    expected = whole.view(2, 5, 2).cumsum(1).view(10, 2)
    for each in (result, expected):
        each.square().sum().backward()
    same((result.global_tensor, given.grad), (expected, whole.grad))

    local = xs.enable_manual_sharding(given.detach(), ("fsdp", None), mesh=line())
    assert local.shape == (3, 2)
    same(xs.disable_manual_sharding(local + 1, ("fsdp", None), (10, 2), mesh=line()), whole + 1)

    def indexing(x):
        return x[x.argmax(1)] + 1

    both = _shard_map(indexing, line(), [(0, None)], [(0, None)])(counting(8, 2).to("xla")) + 1
    same(both, torch.cat([indexing(part) for part in counting(8, 2).split(2)]) + 1)

    def product(a, b):
        summed = _XLAC._xla_spmd_all_reduce("sum", a @ b, 1.0, [[0, 1, 2, 3]])
        return summed, _XLAC._xla_spmd_reduce_scatter("sum", a @ b, 0.5, 0, 4, [[0, 1, 2, 3]])

    a, b = torch.randn(4, 8), torch.randn(8, 3)
    mapped = _shard_map(product, line(), [(None, 0), (0, None)], [(None, None), (0, None)])
    same(mapped(a.to("xla"), b.to("xla")), (a @ b, a @ b / 2))

    local = xs.enable_manual_sharding(given.detach(), ("data", None), mesh=grid())
    with pytest.raises(RuntimeError, match="manual"):
        local.cpu()
    same(given, whole)


@on_four_devices
def test_marks_with_gradients_and_ties():
    given = counting(8, 4).to("xla").requires_grad_()
    result = xs.mark_sharding_with_gradients(given, grid(), ("data", "model"))
    (gradient,) = torch.autograd.grad(result.square().sum(), given)
    assert shard_shape(result) == shard_shape(gradient) == (4, 2)
    same(gradient, 2 * counting(8, 4))
    first, second = xs.shard_as([result.sin(), None], [torch.ones(8, 4).to("xla") + 1, None])
    assert (shard_shape(second[0]), first[1]) == ((4, 2), None)

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    twin = copy.deepcopy(model).to("xla")
    xs.apply_backward_optimization_barrier(twin[1])
    model(counting(8, 4)).sum().backward()
    twin(marked(counting(8, 4), line(), "fsdp", None)).sum().backward()
    same(*([p.grad for p in each.parameters()] for each in (twin, model)))


@on_four_devices
def test_under_torch_compile():
    mesh = grid()

    def function(x, weight):
        hidden = (x @ weight).tanh()
        if x.is_xla:
            xs.mark_sharding(hidden, mesh, ("data", "model"))
        return hidden * 2

    compiled = torch.compile(function, backend="openxla", fullgraph=True)
    x, weight = torch.randn(8, 4), torch.randn(4, 6, requires_grad=True)
    function(x, weight).sum().backward()
    for spec in [(None, None), ("model", None)]:
        ours = marked(weight, mesh, *spec)
        result = compiled(x.to("xla"), ours)
        result.sum().backward()
        with torch.no_grad():
            assert shard_shape(compiled(x.to("xla"), ours)) == shard_shape(result) == (4, 3)
        same((result, ours.grad), (function(x, weight), weight.grad))
    assert counter("DynamoRecordedOpByOp") == 0


@on_four_devices
def test_a_scan_keeps_its_gradients_divided():
    def loss(weights, x):
        return scan(lambda carry, w: ((carry @ w).tanh(), None), x, weights)[0].square().sum()

    weights, x = torch.randn(5, 8, 8, requires_grad=True), torch.randn(4, 8)
    ours = marked(weights, grid(), None, None, "model")
    (gradient,) = torch.autograd.grad(loss(ours, marked(x, grid(), "data", None)), ours)
    assert counter("ControlFlowInPython") == 0
    assert torch.Size(shard_shape(gradient)).numel() < weights.numel()
    same(gradient, *torch.autograd.grad(loss(weights, x), weights), rtol=1e-4, atol=1e-4)


@on_four_devices
def test_loaders_send_shards():
    rows = xs.ShardingSpec(line(), ("fsdp", None), minibatch=True)
    batch = {"x": counting(8, 3), "y": counting(8)}
    settle()
    for sharding in (rows, {"x": rows, "y": None}):
        (sent,) = MpDeviceLoader([batch], "xla", input_sharding=sharding)
        assert (shard_shape(sent["x"]), shard_shape(sent["y"])) == ((2, 3), (8,))
        same(sent, batch)
    assert executions() == 0
    assert shard_shape(*xm.send_cpu_data_to_device(batch["x"], "xla", rows)) == (2, 3)
    for error, data, sharding in [
        (RuntimeError, counting(6, 3), rows),
        (ValueError, [batch["x"]], {"x": rows}),
        (KeyError, batch, {"x": rows}),
    ]:
        with pytest.raises(error):
            list(MpDeviceLoader([data], "xla", input_sharding=sharding))


def _mark_at_random(tensor, seed):
    pick = random.Random(seed)
    mesh = xs.Mesh(pick.sample(range(4), 4), pick.choice([(4,), (2, 2)]))
    entries = [[] for _ in tensor.shape]
    for axis in range(len(mesh.mesh_shape)):
        if entries and pick.random() < 0.85:
            pick.choice(entries).append(axis)
    if tensor.is_xla:
        xs.mark_sharding(tensor, mesh, tuple(tuple(entry) or None for entry in entries))


def check_marked_programs(seeds):
    torch.mark_at_random, failures = _mark_at_random, []
    for seed in seeds:
        program, pick, steps = generate(seed), random.Random(seed), []
        for step in program.steps:
            steps.append(step)
            if (name := defined_by(step)) and ("to(device)" in step or pick.random() < 0.1):
                steps.append(f"torch.mark_at_random({name}, {pick.randrange(1000)})")
        program = Program(tuple(steps), program.outputs)
        if mismatch := judge(program):
            failures.append(f"seed {seed}: {mismatch.description}\n{program}")
    assert not failures, "\n\n".join(failures)
    assert counter("ExecuteReplicated") > len(seeds) // 2


@pytest.mark.parametrize("part", range(20 if FULL else 2))
def test_random_programs_with_random_marks_match_the_cpu(part):
    first = 40 * part
    run_fresh(check_marked_programs, FOUR, seeds=range(first, first + 40))
