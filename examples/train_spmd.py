"""Fine-tunes a pretrained decoder on a two-dimensional mesh of this process's devices.

    CPU_NUM_DEVICES=4 python examples/train_spmd.py --text book.txt

Batches and weights are divided over the mesh's `fsdp` axis, and each layer's matrices also over its
`tensor` axis. The loop is that of one device.
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch import nn

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

# The layers that end attention and the MLP take a divided input, and sum their outputs.
ROW_PARALLEL = ("o_proj", "down_proj", "output.dense")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Fine-tunes a language model on a mesh of devices.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", required=True, help="what to train on, in UTF-8")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    add("--tensor-parallel", type=int, default=2, metavar="DEVICES", help="that share a layer")
    add("--device", choices=("xla", "cpu"), default="xla", help="cpu gives losses to compare with")
    add("--steps", type=int, default=20, help="of the optimizer")
    add("--batch", type=int, default=4, help="sequences in a step")
    add("--context", type=int, default=64, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's")
    add("--output", type=Path, metavar="FOLDER", help="gets the model, for from_pretrained")
    return parser.parse_args()


def make_mesh(tensor_parallel: int) -> xs.Mesh:
    xr.use_spmd()
    count = xr.global_runtime_device_count()
    if tensor_parallel < 1 or count % tensor_parallel:
        raise SystemExit(
            f"--tensor-parallel must divide the {count} devices; CPU_NUM_DEVICES gives the CPU more"
        )
    return xs.Mesh(range(count), (count // tensor_parallel, tensor_parallel), ("fsdp", "tensor"))


def divide(model: nn.Module, mesh: xs.Mesh) -> None:
    """Weights stay on the host until they are marked, so no device ever holds a whole one."""
    for name, weight in model.to("xla").named_parameters():
        if weight.dim() == 2:
            by_input = name.removesuffix(".weight").endswith(ROW_PARALLEL)
            xs.mark_sharding(weight, mesh, ("fsdp", "tensor") if by_input else ("tensor", "fsdp"))


def main() -> None:
    arguments = parse_arguments()
    mesh = make_mesh(arguments.tensor_parallel) if arguments.device == "xla" else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = torch.tensor(tokenizer(arguments.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(text) < arguments.context:
        raise SystemExit(f"{arguments.text} has {len(text)} tokens, fewer than --context")
    windows = text.unfold(0, arguments.context, 1)

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if mesh is not None:
        divide(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate)
    for step in range(arguments.steps):
        tokens = windows[torch.randint(len(windows), (arguments.batch,))].to(arguments.device)
        if mesh is not None:
            xs.mark_sharding(tokens, mesh, ("fsdp", None))
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    if arguments.output is not None:
        model.cpu().save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
