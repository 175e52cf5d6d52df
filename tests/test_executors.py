"""What is interpreted, what is compiled and when, and that the two executors agree."""

import os
import re
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import (
    PRETRAINED,
    address,
    bits,
    compilations,
    counter,
    executions,
    same,
    samples,
    settle,
)
from support.fresh import in_fresh_process, run_fresh
from support.ranks import run_ranks
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_pjrt
import torch_xla
from torch_pjrt import _C

AUTO = {"TORCH_PJRT_EXECUTOR": "auto"}
under_auto = pytest.mark.parametrize("executor", ["auto"], indirect=True)


def xla_compilations():
    return samples("XlaCompileTime")


class Training:
    def __init__(self, device="xla", optimizer=torch.optim.AdamW, dropout=0.0):
        torch.manual_seed(0)
        layers = nn.Linear(64, 512), nn.GELU(), nn.Dropout(dropout), nn.Linear(512, 64)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = optimizer(self.model.parameters(), lr=1e-3)
        self.device = device

    def step(self, rows, seed=0):
        x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed)).to(self.device)
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x), x.sin())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        return loss.item()

    def weights(self):
        return torch.cat([bits(p) for p in self.model.parameters()])


@under_auto
def test_new_shapes_are_not_compiled_and_count_as_they_did():
    with warnings.catch_warnings(action="error"):
        for size in range(3, 23):
            same(torch.ones(size).to("xla").exp().sum(), torch.ones(size).exp().sum())
    assert (executions(), compilations(), samples("InputOutputAliasCount")) == (20, 20, 20)
    assert (xla_compilations(), samples("InterpretTime"), counter("InterpretedOps")) == (0, 20, 40)


@under_auto
def test_a_step_that_repeats_is_compiled_within_a_hundred_runs():
    ours, cpus = Training(), Training("cpu")
    same(
        [ours.step(1024) for _ in range(100)],
        [cpus.step(1024) for _ in range(100)],
        rtol=1e-3,
        atol=0,
    )
    assert xla_compilations() == 1
    settle()
    ours.step(1024)
    assert (executions(), counter("InterpretedOps")) == (1, 0)


@under_auto
def test_a_steady_stretch_is_compiled_inside_a_step_that_keeps_changing():
    def step(x, rows):
        for _ in range(8):
            x = (x * 0.5).tanh() + 1
        return x, torch.ones(rows).to(x.device) @ x[:rows]

    start = torch.randn(512, 512)
    for rows in range(2, 300):
        results = step(start.to("xla"), rows)
        torch_pjrt.sync()
    same(results, step(start, rows), rtol=1e-4, atol=1e-4)
    assert (compilations(), xla_compilations()) == (298, 1)
    assert counter("CompiledStageRuns") > 0


@under_auto
def test_warming_up_the_cache_compiles():
    x = torch.ones(11, 13).to("xla").cos()
    torch_xla._XLAC._xla_warm_up_cache([x], [])
    same(x, torch.ones(11, 13).cos())
    assert (xla_compilations(), counter("InterpretedOps")) == (1, 0)


@under_auto
def test_an_op_without_a_lowering_is_counted_and_does_not_warn():
    with warnings.catch_warnings(action="error"):
        same(
            torch.special.bessel_y1(torch.ones(3).to("xla")), torch.special.bessel_y1(torch.ones(3))
        )
    assert counter("aten::special_bessel_y1") == 1


@under_auto
def test_a_small_cut_runs_on_the_calling_thread():
    x = torch.ones(3).to("xla") + 1
    torch_pjrt.sync()
    assert _C.state_of(x) == "computed"


@under_auto
def test_a_cut_that_nobody_waits_for_runs_all_the_same():
    x = torch.ones(2000, 2000).to("xla").exp()
    torch_pjrt.sync()
    deadline = time.monotonic() + 60
    while _C.state_of(x) != "computed":
        assert time.monotonic() < deadline
        time.sleep(0.01)


@under_auto
def test_the_callers_modes_do_not_reach_the_interpreter():
    x = torch.randn(5, 7)
    product = x.to("xla") @ x.to("xla").T
    with torch.autocast("cpu"), FlopCounterMode(display=False) as flops:
        read = product.cpu()
    same(read, x @ x.T)
    assert flops.get_total_flops() == 0


DRAWS = {
    "uniform": lambda x: x.uniform_(-3, 2),
    "half uniform": lambda x: x.bfloat16().uniform_(),
    "normal": lambda x: x.T.normal_(1, 2),
    "normal of tensors": lambda x: torch.normal(x, x + 1),
    "float64": lambda x: torch.randn_like(x.double()),
    "dropout": lambda x: F.dropout(x, 0.3),
    "bernoulli": lambda x: x.bernoulli(),
    "exponential": lambda x: x.exponential_(2),
    "randint": lambda x: torch.randint_like(x, -5, 100),
    "randperm": lambda x: torch.randperm(70, device=x.device),
    "multinomial": lambda x: x.multinomial(5),
    "with replacement": lambda x: x.multinomial(50, True),
    "poisson": lambda x: torch.poisson(x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_both_executors_follow_one_random_stream(name):
    drawn = []
    for executor in ("compile", "interpret"):
        _C.set_executor(executor)
        torch.manual_seed(1)
        drawn.append(DRAWS[name](torch.rand(20, 30).to("xla")).cpu())
    same(*drawn, rtol=1e-4, atol=1e-5)
    assert (counter("CompiledStageRuns") == 0) == (name != "poisson")


@pytest.mark.parametrize(
    "draw",
    [lambda x, n: x.uniform_(-n, n), lambda x, n: x.normal_(n, n), lambda x, n: x.roll(n, 1)],
    ids=["uniform", "normal", "roll"],
)
def test_numbers_that_change_make_no_new_programs(draw):
    for number in range(1, 9):
        draw(torch.ones(3, 10).to("xla"), number).cpu()
    assert compilations() == 2


def test_a_shift_that_changes_gives_the_cpus_roll():
    x = torch.randn(3, 7).bfloat16()
    for shift in range(-9, 9):
        same(x.to("xla").roll((shift, 2 * shift), (1, 0)), x.roll((shift, 2 * shift), (1, 0)))


def test_bad_bounds_raise_at_the_call_after_good_ones():
    x = torch.ones(3).to("xla").uniform_(0, 1).normal_(0, 1)
    with pytest.raises(RuntimeError, match="from"):
        x.uniform_(1, 0)
    with pytest.raises(RuntimeError, match="std >= 0"):
        x.normal_(0, -1)


@pytest.mark.parametrize("executor", ["compile", "interpret"], indirect=True)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_packed_layer_is_one_loop_for_each_direction(kind):
    layer, x, results = kind(5, 6, 2, bidirectional=True), torch.randn(9, 4, 5), []
    for device in ("cpu", "xla"):
        given = x.to(device).requires_grad_()
        packed = nn.utils.rnn.pack_padded_sequence(given, [3, 9, 1, 9], enforce_sorted=False)
        output, state = layer.to(device)(packed)
        loss = output.data.sin().sum() + sum(each.cos().sum() for each in state)
        results.append(
            (output.data, state, torch.autograd.grad(loss, [given, *layer.parameters()]))
        )
    same(results[1], results[0], rtol=1e-4, atol=1e-5)
    assert counter("xla::recur") == 4


def train_past_the_switch(is_loaded):
    done = threading.Event()

    def load():
        while is_loaded and not done.is_set():
            torch.ones(1000).sum()

    threading.Thread(target=load, daemon=True).start()
    training = Training(dropout=0.1)
    for step in range(110):
        training.step(1024, step)
    done.set()
    assert counter("InterpretedOps") > 0 < xla_compilations()
    return training.weights().tolist()


def test_a_script_gives_the_same_bits_whatever_the_load():
    idle, loaded = (
        run_fresh(train_past_the_switch, AUTO, is_loaded=each) for each in (False, True)
    )
    assert idle == loaded


def train_deterministically(steps, path):
    torch.use_deterministic_algorithms(True)
    training = Training()
    if path.exists():
        model, optimizer = torch.load(path)
        training.model.load_state_dict(model)
        training.optimizer.load_state_dict(optimizer)
    for step in steps:
        training.step(1024, step)
    torch.save((training.model.state_dict(), training.optimizer.state_dict()), path)
    return training.weights().tolist()


def test_a_deterministic_run_resumes_with_the_bits_of_an_uninterrupted_one(tmp_path):
    whole = run_fresh(train_deterministically, AUTO, steps=range(110), path=tmp_path / "whole")
    for steps in (range(60), range(60, 110)):
        resumed = run_fresh(train_deterministically, AUTO, steps=steps, path=tmp_path / "parts")
    assert resumed == whole


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW])
def test_both_executors_give_adam_the_same_bits(make):
    """So a replica's update need not be compiled."""
    starts = [torch.randn(5), torch.randn(301, 1003), torch.randn(5, 3, 3, 3)]
    outcomes = []
    for executor in ("compile", "interpret"):
        _C.set_executor(executor)
        torch.manual_seed(0)
        weights = [nn.Parameter(each.to("xla")) for each in starts]
        optimizer = make(weights, weight_decay=0.1)
        for _ in range(3):
            for each in weights:
                # Some of the squares are denormal.
                scales = 10.0 ** torch.randint(-22, 1, each.shape)
                each.grad = (torch.randn(each.shape) * scales).to("xla")
            optimizer.step()
        squares = [optimizer.state[each]["exp_avg_sq"] for each in weights]
        outcomes.append([bits(each) for each in weights + squares])
    same(*outcomes)


def train_a_replica(optimizer, uses_ddp):
    """The first rank's shapes repeat, and the second's never do."""
    rank, training = dist.get_rank(), Training(optimizer=optimizer)
    if uses_ddp:
        training.model = nn.parallel.DistributedDataParallel(training.model)
    else:
        for parameter in training.model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad) and None)
    for step in range(110):
        if step == 100:
            settle()
        training.step(1024 if rank == 0 else 5 + step, 2 * step + rank)
    assert (counter("InterpretedOps") == 0) == (rank == 0)
    return training.weights().tolist()


@under_auto
@pytest.mark.parametrize(
    ("optimizer", "uses_ddp"), [(torch.optim.AdamW, True), (torch.optim.RMSprop, False)]
)
def test_replicas_keep_the_same_bits_when_their_shapes_differ(optimizer, uses_ddp):
    first, second = run_ranks(2, train_a_replica, optimizer=optimizer, uses_ddp=uses_ddp)
    assert first == second


def train_with_adam_uncompiled():
    weights = []
    for device, group in (("xla", None), ("cpu", dist.new_group(backend="gloo"))):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(33, 301), nn.Tanh(), nn.Linear(301, 7)).to(device)
        model = nn.parallel.DistributedDataParallel(
            layers, process_group=group, gradient_as_bucket_view=True
        )
        optimizer, places = torch.optim.AdamW(model.parameters(), eps=1e-4), set()
        torch.manual_seed(dist.get_rank())
        for step in range(6):
            optimizer.zero_grad()
            model(torch.randn(2, 5, 33).to(device)).square().mean().backward()
            optimizer.step()
            if step >= 2 and device == "xla":
                places.add(address(layers[0].weight.grad))
                assert len(places) == 1
        weights.append(layers.state_dict())
    same(*weights)
    assert xla_compilations() == 0


@under_auto
def test_a_short_job_with_adam_compiles_nothing_and_keeps_its_bucket():
    run_ranks(2, train_with_adam_uncompiled)


@in_fresh_process(TORCH_PJRT_EXECUTOR="verify")
def test_verify_names_the_op_and_the_line_of_a_planted_fault():
    _C.plant_fault("aten::tanh")
    x = torch.randn(50).to("xla").exp()
    y = (x.tanh() * 2).sum()
    line = test_verify_names_the_op_and_the_line_of_a_planted_fault.body.__code__.co_firstlineno + 4
    where = re.escape(f"{os.path.basename(__file__)}:{line}")
    with pytest.raises(RuntimeError, match=rf"disagree on aten::tanh at \S*{where}: 50 of the 50"):
        y.item()
    assert x.cpu().shape == (50,)


@in_fresh_process(TORCH_PJRT_EXECUTOR="verify")
def test_verify_is_silent_on_a_pretrained_model():
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(PRETRAINED, num_hidden_layers=2).to("xla").train()
    texts = ["Two executors.", "One gives the other a second opinion."]
    inputs = AutoTokenizer.from_pretrained(PRETRAINED)(texts, padding=True, return_tensors="pt")
    optimizer = torch.optim.AdamW(model.parameters())
    model(**inputs.to("xla")).last_hidden_state.square().mean().backward()
    optimizer.step()
    torch_pjrt.sync(wait=True)
    assert counter("VerifiedOps") > 200


@under_auto
def test_explain_ends_with_where_the_time_went():
    x = torch.ones(900, 900).to("xla")
    with torch_pjrt.explain(quiet=True) as explanation:
        y = x @ x @ x
        y[0, 0].neg().item()
    assert explanation.seconds["interpreted"] > 0 == explanation.seconds["compiling"]
    line = test_explain_ends_with_where_the_time_went.__code__.co_firstlineno + 4
    assert next(iter(explanation.lines)).endswith(f"test_executors.py:{line}")
    assert "none yet, as it is interpreted" in str(explanation)
    assert str(explanation).endswith(explanation.summary)


@in_fresh_process(TORCH_PJRT_EXECUTOR="fastest")
def test_an_unknown_executor_is_an_error():
    with pytest.raises(ValueError, match="TORCH_PJRT_EXECUTOR must be one of auto, compile"):
        torch.ones(1, device="xla")


@under_auto
@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss])
def test_a_loss_whose_out_form_resizes_is_interpreted_too(loss):
    x, y = torch.randn(2, 9, 5)
    for _ in range(2):
        same(loss(x.to("xla"), y.to("xla")), loss(x, y))
    assert xla_compilations() == 0


@under_auto
def test_a_kernel_gets_the_tensors_that_only_it_reads():
    x, labels = torch.randn(3, 5), torch.tensor([[3, 0, -1, 0, 0]] * 3)
    gradient = torch.func.grad(F.multilabel_margin_loss)
    same(gradient(x.to("xla"), labels.to("xla")), gradient(x, labels))
