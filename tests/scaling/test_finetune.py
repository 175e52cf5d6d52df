"""examples/finetune.py follows the CPU, and resumes after kill -9 as if nothing had happened."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from following import SETTLED
from support import ROOT, compilations, full_only
from support.ranks import run_ranks
from torch.distributed.checkpoint import filesystem
from torch.multiprocessing import ProcessExitedException
from torch.optim.optimizer import register_optimizer_step_post_hook

import torch_pjrt

EXAMPLE = ROOT / "examples" / "finetune.py"
TEXT = "the quick brown fox jumps over the lazy dog .\n" * 20


def make_files(folder, dropout):
    import tokenizers
    import transformers

    (folder / "text").write_text(TEXT)
    words = {word: index for index, word in enumerate(sorted(set(TEXT.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "."))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": len(words), "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(folder)  # For the imports that it makes.
    transformers.AutoTokenizer.from_pretrained(folder)


def losses_in(output):
    return {int(step): float(x) for step, x in re.findall(r"step +(\d+) +loss (\S+)", output)}


def run_rank(rank, log, arguments, sabotage):
    counts = []
    register_optimizer_step_post_hook(lambda *_: counts.append(compilations()))
    if sabotage:
        sabotage(rank)
    sys.argv = list(map(str, [EXAMPLE, *arguments]))
    with log.open("a") as sys.stdout:
        try:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        except SystemExit as refusal:
            print(refusal)
    sys.stdout = sys.__stdout__
    assert len(set(counts[SETTLED:])) <= 1, counts


def finetune(folder, checkpoints, *arguments, ranks=2, sabotage=None):
    """Returns what it printed. The ranks are forked, which spares them the imports."""
    files = ["--text", folder / "text", "--model", folder, "--checkpoints", folder / checkpoints]
    sizes = ["--steps=8", "--save-every=2", "--context=8", "--learning-rate=0.1"]
    (log := folder / "log").write_text("")
    job = run_rank, (log, [*files, *sizes, *arguments], sabotage), ranks, "fork"
    if sabotage:
        with pytest.raises((ProcessExitedException, torch.multiprocessing.ProcessRaisedException)):
            torch_pjrt.launch(*job)
    else:
        torch_pjrt.launch(*job)
    return log.read_text()


def kill_while_writing_the_second_checkpoint(rank):
    write = filesystem._write_item

    def write_or_die(transforms, stream, *args, **kwargs):
        if rank == 1 and stream.tell() > 0 and (Path(stream.name).parents[1] / "step-2").exists():
            stream.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return write(transforms, stream, *args, **kwargs)

    filesystem._write_item = write_or_die


def killed_and_resumed(folder):
    make_files(folder, dropout=0.1)
    os.environ["TORCH_PJRT_EXECUTOR"] = "auto"
    expected = losses_in(finetune(folder, "whole", "--parallel=fsdp"))
    job = folder, "killed", "--parallel=fsdp"
    before = losses_in(finetune(*job, sabotage=kill_while_writing_the_second_checkpoint))
    assert before == {step: expected[step] for step in range(1, 5)}
    assert sorted(os.listdir(folder / "killed")) == ["step-2", "step.partial"]
    assert losses_in(finetune(*job)) == {step: expected[step] for step in range(3, 9)}
    assert os.listdir(folder / "killed") == ["step-8"]

    assert "has the seed 0, not 1" in finetune(*job, "--seed=1", ranks=1)
    (folder / "text").write_text(TEXT, "utf-16", newline="\r\n")
    assert "resuming after step 8" in finetune(*job, ranks=1)
    os.truncate(folder / "killed" / "step-8" / "__1_0.distcp", 100)
    assert "cannot load the checkpoint" in finetune(*job, ranks=1)


def test_a_run_that_is_killed_during_a_save_resumes(tmp_path):
    run_ranks(1, killed_and_resumed, backend=None, folder=tmp_path)


def beside_the_cpu(folder):
    from safetensors.torch import load_file

    make_files(folder, dropout=0.0)
    alone = ["--device=cpu", "--steps=16", "--output", folder / "expected"]
    expected = losses_in(finetune(folder, "cpu", *alone, ranks=1))
    assert expected[16] < expected[1] - 0.5
    losses = losses_in(finetune(folder, "xla", "--parallel=ddp"))
    later = ["--parallel=fsdp", "--steps=16", "--output", folder / "actual"]
    losses |= losses_in(finetune(folder, "xla", *later))
    assert losses == pytest.approx(expected, abs=1e-3)
    weights = [load_file(folder / name / "model.safetensors") for name in ("actual", "expected")]
    assert weights[0].keys() == weights[1].keys()
    torch.testing.assert_close(*(w["transformer.wte.weight"] for w in weights), atol=1e-3, rtol=0)


@full_only
def test_ddp_and_then_fsdp_follow_the_cpu(tmp_path):
    run_ranks(1, beside_the_cpu, backend=None, folder=tmp_path)


def run_pretrained(checkpoints, kill_when=None):
    """Returns the losses. The launcher and its ranks are killed together, as by a power cut."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--parallel=fsdp", "--steps=6", "--save-every=2", "--batch=2", "--context=32"]
    command = [*launcher, EXAMPLE, "--text", ROOT / "README.md", "--checkpoints", checkpoints]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as job:
        try:
            while kill_when and not kill_when():
                assert job.poll() is None
                time.sleep(0.01)
            if kill_when:
                import psutil

                for process in (*psutil.Process(job.pid).children(recursive=True), job):
                    process.kill()
            output, _ = job.communicate(timeout=600)
        finally:
            job.terminate()
    assert job.returncode == (-signal.SIGKILL if kill_when else 0)
    return losses_in(output)


@full_only
@pytest.mark.timeout(1800)
def test_a_pretrained_model_under_torchrun_is_killed_and_resumes(tmp_path):
    expected, folder = run_pretrained(tmp_path / "whole"), tmp_path / "killed"

    def is_saving_again():
        return (folder / "step-2").exists() and any(folder.glob("step.partial/*.distcp"))

    run_pretrained(folder, is_saving_again)
    assert run_pretrained(folder) == {step: expected[step] for step in range(3, 7)}
