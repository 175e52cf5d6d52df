"""Fine-tunes a pretrained language model from Hugging Face on a text file.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --text book.txt --parallel fsdp

The same command resumes from the last whole checkpoint, even on another number of ranks or with the
other kind of parallelism. This is plain PyTorch: only the device's name is about XLA.
"""

import argparse
import fcntl
import hashlib
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any

import charset_normalizer
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WARM_UP_STEPS = 10
CHECKPOINT_FORMAT = 1
# Given all code pages to choose from, charset-normalizer often takes Latin-1 for one of its kin.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Fine-tunes a language model on a text file.",
        epilog="Any plain text will do, such as a book from https://www.gutenberg.org.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", required=True, help="what to train on")
    add("--encoding", help="of the text; Unicode and Latin-1 are detected")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--parallel", choices=("ddp", "fsdp"), default="ddp", help="replicate or shard the model")
    add("--device", choices=("xla", "cpu"), default="xla", help="where to train")
    add("--steps", type=positive, default=100, help="of the optimizer, resumed ones included")
    add("--batch", type=positive, default=8, help="sequences in a step, on all ranks together")
    add("--context", type=positive, default=128, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's, after the warm-up")
    add("--seed", type=int, default=0, help="of the batches and the dropout")
    add("--checkpoints", type=Path, metavar="FOLDER", default="checkpoints", help="to resume from")
    add("--save-every", type=positive, metavar="STEPS", default=25, help="between checkpoints")
    add("--output", type=Path, metavar="FOLDER", help="gets the model, for from_pretrained")
    return parser.parse_args()


def read_text(path: Path, encoding: str | None) -> str:
    """Every kind of line end becomes "\\n"."""
    try:
        if encoding:
            text = path.read_text(encoding)
        else:
            text = str(charset_normalizer.from_path(path, cp_isolation=ENCODINGS).best() or "")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"cannot decode {path} as {encoding}: {error}") from error
    if not text or "\0" in text:
        raise SystemExit(f"found no text in {path}; if there is some, name its --encoding")
    return io.StringIO(text, newline=None).read()


def load_pretrained(name: str) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.train(), transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load the language model {name}: {error}") from error


def check_sizes(options: argparse.Namespace, token_count: int, config: Any) -> None:
    longest = getattr(config, "max_position_embeddings", options.context)
    if not 2 <= options.context <= longest:
        raise SystemExit(f"expected a --context from 2 to {longest}, got {options.context}")
    if token_count < options.context:
        raise SystemExit(f"{options.text} has {token_count} tokens, but --context needs more")
    if options.batch % dist.get_world_size():
        raise SystemExit(f"{dist.get_world_size()} ranks cannot share a --batch of {options.batch}")


def parallelize(model: Any, options: argparse.Namespace) -> nn.Module:
    if options.parallel == "ddp":
        return DistributedDataParallel(model.to(options.device), gradient_as_bucket_view=True)
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    blocks = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
    for module in (*reversed(blocks), model):
        fully_shard(module, mesh=mesh)
    return model  # type: ignore[no-any-return]


class Checkpoints:
    """A checkpoint gets its name by a rename once it is whole, so a kill can never leave half."""

    def __init__(
        self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, run: dict[str, Any]
    ) -> None:
        self._folder, self._model, self._optimizer, self._run = folder, model, optimizer, run
        self._partial = folder / "step.partial"
        if dist.get_rank() == 0:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise SystemExit(f"another run is using {folder}") from error
            except OSError as error:
                raise SystemExit(f"cannot keep checkpoints in {folder}: {error}") from error

    def save(self, step: int) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(self._partial, ignore_errors=True)
        dist.barrier()
        dcp.save(self._state() | {"run": json.dumps(self._run)}, checkpoint_id=self._partial)
        if dist.get_rank() == 0:
            older = self._whole()
            self._partial.rename(self._folder / f"step-{step}")
            os.fsync(self._descriptor)  # The new name must last before the older ones go.
            for path in older.values():
                shutil.rmtree(path)

    def resume(self) -> int:
        """Returns the number of steps that are done."""
        latest = [max(self._whole().items(), default=(0, None))]
        dist.broadcast_object_list(latest)
        step, path = latest[0]
        if path is None:
            return 0
        for name, value in json.loads(self._load({"run": ""}, path)["run"]).items():
            if value != self._run.get(name):
                raise SystemExit(
                    f"{path} has the {name} {value}, not {self._run.get(name)}: "
                    "choose another folder with --checkpoints"
                )
        state = self._load(self._state(), path)
        states.set_model_state_dict(self._model, state["model"])
        states.set_optimizer_state_dict(self._model, self._optimizer, state["optimizer"])
        return step

    @staticmethod
    def _load(state: dict[str, Any], path: Path) -> dict[str, Any]:
        try:
            dcp.load(state, checkpoint_id=path)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise SystemExit(f"cannot load the checkpoint {path}: {cause!r}") from error
        return state

    def _state(self) -> dict[str, Any]:
        model, optimizer = states.get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def _whole(self) -> dict[int, Path]:
        numbered = ((path.name.removeprefix("step-"), path) for path in self._folder.glob("step-*"))
        return {int(number): path for number, path in numbered if number.isdecimal()}


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    tokens: torch.Tensor,
    step: int,
    options: argparse.Namespace,
) -> float:
    """The batch, the dropout and the rate all follow from the step's number, so none is saved."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(hash((options.seed, step)))
    windows = tokens.unfold(0, options.context, 1)
    batch = windows[torch.randint(len(windows), (options.batch,))].chunk(ranks)[rank]
    batch = batch.to(options.device)
    torch.manual_seed(hash((options.seed, step, rank)))
    for group in optimizer.param_groups:
        group["lr"] = options.learning_rate * min(step / WARM_UP_STEPS, 1.0)
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    mean: torch.Tensor = loss.detach() / ranks
    dist.all_reduce(mean)
    optimizer.step()
    optimizer.zero_grad()
    return mean.item()


def export(model: Any, wrapped: nn.Module, tokenizer: Any, folder: Path) -> None:
    whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = states.get_model_state_dict(wrapped, options=whole)
    if dist.get_rank() == 0:
        plain = transformers.AutoModelForCausalLM.from_config(model.config)
        plain.load_state_dict(weights)
        plain.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(f"{line}\n", end="", flush=True)


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text, options.encoding)
    backend = "xla" if options.device == "xla" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    torch.use_deterministic_algorithms(True)  # So that a resumed run gives the same bits.
    torch.manual_seed(options.seed)
    model, tokenizer = load_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    check_sizes(options, len(tokens), model.config)
    wrapped = parallelize(model, options)
    optimizer = torch.optim.AdamW(wrapped.parameters(), options.learning_rate)
    run: dict[str, Any] = {"format": CHECKPOINT_FORMAT}
    run |= {name: getattr(options, name) for name in ("model", "batch", "context", "seed")}
    run["text's checksum"] = hashlib.sha256(text.encode()).hexdigest()[:12]
    checkpoints = Checkpoints(options.checkpoints, wrapped, optimizer, run)
    done = checkpoints.resume()
    report(f"{len(tokens):,} tokens; " + (f"resuming after step {done}" if done else "starting"))
    for step in range(done + 1, options.steps + 1):
        report(f"step {step:4}  loss {train_step(wrapped, optimizer, tokens, step, options):.6f}")
        if step % options.save_every == 0 or step == options.steps:
            checkpoints.save(step)
            report(f"saved step {step} in {options.checkpoints}")
    if options.output:
        export(model, wrapped, tokenizer, options.output)
        report(f"saved the model in {options.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
