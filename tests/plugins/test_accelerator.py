"""What a plugin that is not the CPU's is given: few transfers, queued launches, and half types."""

import copy
import dataclasses
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import counter, ranks, same
from support.abacus import as_h100, logged
from support.fresh import run_fresh
from support.ranks import run_ranks
from support.values import everyone, mine
from torch import nn

import torch_pjrt
from torch_pjrt import _C, plugin


def forget_the_log():
    torch_pjrt.sync(wait=True)
    Path(os.environ["ABACUS_LOG"]).write_text("")


def steady_steps():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 16), nn.TransformerEncoder(layer, 3)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randint(50, (2, 8)).to("xla")).square().mean().backward()
            optimizer.step()
            schedule.step()
            torch_pjrt.sync()

    train(4)
    assert not logged("float64")
    forget_the_log()
    train(5)
    torch_pjrt.wait()
    return logged("traffic")


@pytest.mark.parametrize("stage_ops", [2048, 96])
def test_a_steady_step_has_two_uploads_and_is_queued_behind_the_last(use, stage_ops):
    use(TORCH_PJRT_STAGE_OPS=str(stage_ops))
    traffic = run_fresh(steady_steps)
    assert traffic.count("upload") == 2 * 5
    launches = [line.split()[1] for line in traffic if line.startswith("launch")]
    stages = len(launches) // 5
    assert (stages == 1) == (stage_ops == 2048)
    for this, of_next_step in zip(launches, launches[stages:], strict=False):
        assert traffic.index(f"launch {of_next_step}") < traffic.index(f"await {this}")


def fail_late():
    table = torch.arange(4.0).to("xla")
    wrong = table[torch.tensor([7]).to("xla")]
    torch_pjrt.sync()
    later = wrong + 1
    with pytest.raises(IndexError, match="out of range"):
        later.cpu()
    same(table * 2, torch.arange(4.0) * 2)
    os.environ["ABACUS_FAULT"] = "broken_later"
    table += 1
    with pytest.raises(RuntimeError, match="a bead has cracked"):
        torch_pjrt.sync(wait=True)


def test_errors_of_queued_launches_are_raised(use):
    run_fresh(fail_late)


def read_parts():
    host = torch.randn(512, 512)
    table = host.to("xla") + 0
    forget_the_log()
    same((table[7, 9], table[100]), (host[7, 9], host[100]))
    assert logged("downloaded") == ["4", "2048"]


def test_a_read_moves_only_the_bytes_asked_for(use):
    run_fresh(read_parts)


def pending(*tensors):
    return _C.pending_graph(list(tensors), "hlo")


def precisions():
    import torch_xla.backends

    def of_matmul_and_convolution():
        x = torch.ones(2, 2, 2).to("xla")
        texts = pending(x @ x), pending(F.conv1d(x, x))
        return tuple(
            (re.findall(r"operand_precision=\{(\w+)", text) or ["default"])[0] for text in texts
        )

    assert of_matmul_and_convolution() == ("highest", "high")
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = False, True
    assert of_matmul_and_convolution() == ("high", "highest")
    torch.set_float32_matmul_precision("medium")
    assert of_matmul_and_convolution() == ("default", "highest")
    torch_xla.backends.set_mat_mul_precision("high")
    assert of_matmul_and_convolution() == ("high", "high")


def test_the_precision_flags_are_honoured(use):
    run_fresh(precisions)


def attend(dropout, dtype, mask_shape):
    torch.manual_seed(0)
    # Enough scores for several blocks, of which the last overlaps the one before.
    query, key, value = (torch.randn(2, heads, 2100, 8).to(dtype) for heads in (4, 2, 2))
    mask = torch.rand(mask_shape) < 0.9 if mask_shape else None
    outcomes = []
    for backend in ("FLASH_ATTENTION", "MATH"):
        given = [each.to("xla").requires_grad_() for each in (query, key, value)]
        torch.manual_seed(1)
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
            out = F.scaled_dot_product_attention(
                *given,
                mask if mask is None else mask.to("xla"),
                dropout,
                mask is None,
                enable_gqa=True,
            )
        results = [out, *torch.autograd.grad(out, given, query.to("xla"))]
        assert ("[2,4,2100,2100]" in pending(*results)) == (backend == "MATH")
        outcomes.append([each.cpu() for each in results])
    same(*outcomes, atol=1e-4 if dtype == torch.float32 else 0.05, rtol=0.02)


@pytest.mark.parametrize(
    ("dropout", "dtype", "mask_shape"),
    [(0.0, torch.bfloat16, None), (0.3, torch.float32, (2, 1, 1, 2100))],
)
def test_attention_in_blocks_matches_all_the_scores(use, dropout, dtype, mask_shape):
    run_fresh(attend, dropout=dropout, dtype=dtype, mask_shape=mask_shape)


def compile_attention_with_dropout():
    x = torch.randn(2, 2, 8, 8).to("xla").requires_grad_()
    outcomes = []
    for wrap in (lambda f: f, torch.compile):
        torch.manual_seed(1)
        out = wrap(lambda y: F.scaled_dot_product_attention(y, y, y, dropout_p=0.5))(x)
        outcomes.append((out, torch.autograd.grad(out.sum(), x)))
    same(*outcomes)


def test_attention_with_dropout_can_be_compiled(use):
    run_fresh(compile_attention_with_dropout)


def attend_without_cudnn():
    host = torch.randn(1, 2, 64, 16).bfloat16()
    x = host.to("xla")
    with pytest.warns(UserWarning, match="without cuDNN"):
        same(
            F.scaled_dot_product_attention(x, x, x),
            F.scaled_dot_product_attention(host, host, host),
            atol=0.03,
            rtol=0.02,
        )
    assert (counter("CudnnAttentionRefused"), counter("CudnnAttentionAccepted")) == (1, 0)


def test_cudnn_is_left_out_if_it_fails_its_check(use):
    use(**as_h100({}) | {"TORCH_PJRT_CUDNN_ATTENTION": "1"})
    run_fresh(attend_without_cudnn)


def convolve_integers():
    x, weight = torch.randint(-(2**40), 2**40, (2, 4, 7, 6)), torch.randint(-99, 99, (4, 2, 3, 2))
    for convolve in (F.conv2d, F.conv_transpose2d):
        options = {"stride": (2, 1), "padding": (3, 0), "groups": 2}
        found = convolve(x.to("xla"), weight.to("xla"), **options)
        assert " convolution(" not in pending(found)
        same(found, convolve(x, weight, **options))


def test_integers_are_convolved_without_cudnn(use):
    run_fresh(convolve_integers)


def sort_by_keys():
    floats = torch.tensor(
        [[0.0, -0.0, torch.nan, -torch.inf, 2, -1e-30, 2, -torch.nan, torch.inf] * 3]
    )
    integers = torch.tensor([[3, -(2**63), 0, 2**63 - 1, -1, 3] * 4])
    for host in (floats, floats.double(), floats.half(), integers, integers.byte(), integers > 0):
        for descending in (False, True):
            found = host.to("xla").sort(descending=descending, stable=True)
            same(tuple(found), tuple(host.sort(descending=descending, stable=True)))
    for count in (1, 20):
        for largest in (False, True):
            same(
                floats.to("xla").topk(count, largest=largest)[0],
                floats.topk(count, largest=largest)[0],
            )
    assert " sort(" not in pending(torch.multinomial(torch.ones(2, 99, device="xla"), 1))


def test_sorts_by_radix_keys_keep_pytorchs_order(use):
    run_fresh(sort_by_keys)


def keep_doubles_where_they_matter():
    same(
        torch.full((2,), 2.0**40 + 1, dtype=torch.int64, device="xla"), torch.full((2,), 2**40 + 1)
    )
    host = torch.tensor([0.1, 1e-30, 7.0])
    same(tuple(host.to("xla").frexp()), tuple(host.frexp()))
    assert torch.equal((host.double().to("xla") * 0.1).cpu(), host.double() * 0.1)


def test_float64_stays_where_it_is_needed(use):
    run_fresh(keep_doubles_where_they_matter)


def switch_determinism():
    found = []
    for is_on in (False, True, False):
        torch.use_deterministic_algorithms(is_on)
        (torch.ones(2).to("xla") * 2).cpu()
        found.append(b"xla_gpu_deterministic_ops" in bytes.fromhex(logged("compiled")[-1]))
    assert found == [False, True, False]


def test_deterministic_mode_reaches_the_compiler(use):
    use(PJRT_DEVICE="CUDA")
    run_fresh(switch_determinism)


def reduce_twice():
    for dtype in (torch.float32, torch.bfloat16):
        x = mine().to(dtype)
        dist.all_reduce(x)
        same(x, everyone().sum(0).to(dtype))
    dist.barrier()
    return logged("replica")


def test_replicas_share_a_launch_id(use, monkeypatch):
    use(ABACUS_DEVICES="2")
    monkeypatch.setattr(ranks, "as_threads", True)
    ids = run_ranks(2, reduce_twice)[0]
    assert sorted(map(ids.count, set(ids))) == [2, 2]
    assert "0" not in ids


def generate():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)).eval()
    on_xla, prompt = copy.deepcopy(model).to("xla"), torch.randint(3, 99, (2, 5))
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    same(on_xla.generate(prompt.to("xla"), **options), model.generate(prompt, **options))
    return Path(os.environ["XLA_SAVE_TENSORS_FILE"]).read_text()


def test_generate_compiles_the_model_once_for_all_tokens(use, tmp_path):
    use(XLA_SAVE_TENSORS_FILE=str(tmp_path / "graphs"), XLA_SAVE_TENSORS_FMT="stablehlo")
    programs = run_fresh(generate).split("module @")
    # For the prompt, and for a token before and after its scalars have been seen to change.
    assert 2 <= len({text.split("\n}\n")[0] for text in programs if "dot_general" in text}) <= 3


def test_batches_are_padded_to_few_sizes():
    lengths = {torch_pjrt.pad_to_bucket(torch.ones(1, n)).shape[1] for n in range(1, 129)}
    assert lengths == {16, 24, 32, 48, 64, 96, 128}
    ones = torch.ones(1, 3, dtype=torch.long)
    batch = {
        "input_ids": ones,
        "attention_mask": ones,
        "labels": ones,
        "kind": ones[0],
        "name": "a",
    }
    padded = torch_pjrt.pad_to_bucket(batch, [2, 4, 8], value=7, side="left")
    assert [padded[key][0, 0].item() for key in ("input_ids", "attention_mask", "labels")] == [
        7,
        0,
        -100,
    ]
    assert (padded["labels"].shape, padded["kind"].shape, padded["name"]) == ((1, 4), (3,), "a")
    with pytest.raises(ValueError, match=r"up to one of .*, got 3"):
        torch_pjrt.pad_to_bucket(ones, [2])


def compute_without_float64():
    lacking = dataclasses.replace(plugin.description(), missing_dtypes=(torch.float64,))
    plugin.register("LIBRARY", lacking)
    host = torch.rand(5) + 0.5
    x = host.to("xla")
    same(x * 0.1 + torch.rand(5, device="xla").exponential_().clamp(max=0), host * 0.1)
    with pytest.warns(UserWarning, match="lgamma has no xla lowering"):
        same(x.lgamma(), host.lgamma())
    assert not logged("float64")


def test_a_plugin_without_float64_is_never_given_any(use):
    run_fresh(compute_without_float64)
