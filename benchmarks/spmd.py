"""Times a Llama's step under SPMD on two devices, beside `fully_shard` on two ranks.

    python benchmarks/spmd.py

The two take turns in fresh processes, and must reach the same loss.
"""

import json
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import torch_pjrt
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

WARM_UP_STEPS, STEPS, ROUNDS = 4, 20, 3
WORDS, BATCH, LENGTH = 4096, 8, 128


def llama() -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to("xla")  # type: ignore[no-any-return]


def train(kind: str) -> None:
    began, model, mesh = time.perf_counter(), llama(), None
    if kind == "spmd":
        mesh = xs.get_1d_mesh("fsdp")
        model = SpmdFullyShardedDataParallel(model, mesh=mesh, shard_output=lambda *_: None)
    else:
        dist.init_process_group("xla", init_method="xla://")
        for part in (*model.get_submodule("model.layers").children(), model):
            fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            torch_pjrt.sync(wait=True)
            start = time.perf_counter()
        tokens = torch.randint(WORDS // 8, (BATCH, LENGTH))
        if mesh is None:
            tokens = tokens.chunk(2)[dist.get_rank()].to("xla")
        else:
            tokens = xs.mark_sharding(tokens.to("xla"), mesh, ("fsdp", None)).global_tensor
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_pjrt.sync()
    torch_pjrt.sync(wait=True)
    end = time.perf_counter()
    if mesh is None:
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
    figures = (end - start) / STEPS, end - began, loss.item()
    if mesh is not None or dist.get_rank() == 0:
        print(json.dumps(figures))


def measure(kind: str) -> list[float]:
    variables, launcher = {"TORCH_PJRT_EXECUTOR": "compile"}, []
    if kind == "spmd":
        variables |= {"XLA_USE_SPMD": "1", "CPU_NUM_DEVICES": "2"}
    else:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append("--nproc-per-node=2")
    command = [sys.executable, *launcher, __file__, kind]
    output = subprocess.check_output(command, env=os.environ | variables, timeout=600)
    return json.loads(output)  # type: ignore[no-any-return]


def main() -> None:
    print("| SPMD, ms | fully_shard, ms | Ratio | Whole jobs, s |\n|---|---|---|---|")
    for _ in range(ROUNDS):
        ours, theirs = measure("spmd"), measure("fully_shard")
        torch.testing.assert_close(ours[2], theirs[2], rtol=1e-3, atol=0)
        print(
            f"| {1e3 * ours[0]:.0f} | {1e3 * theirs[0]:.0f} | {theirs[0] / ours[0]:.2f}x "
            f"| {ours[1]:.1f} and {theirs[1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
