"""Accelerate and the Trainer, on one rank and on two, follow their own run on the CPU.

They are imported in fresh processes only, since each decides at import whether to use xla.
"""

import os

import pytest
import torch
from following import SETTLED, WORDS, Model, batch, sgd
from support import compilations, executions, fallbacks, full_only, same
from support.ranks import run_ranks

import torch_pjrt

STEPS = 8


def accelerated(device, _folder):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert accelerator.device.type == device
    model = Model(seed=accelerator.process_index)  # The first rank's weights must win.
    rows, size = torch.cat([batch(step) for step in range(STEPS)]), 4 // accelerator.num_processes
    loaders = [torch.utils.data.DataLoader(each, size) for each in (rows, rows[:9])]
    model, optimizer, *loaders = accelerator.prepare(model, sgd(model.parameters()), *loaders)
    losses, counts = [], []
    for tokens in loaders[0]:
        with accelerator.accumulate(model):
            loss = model(tokens)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                counts.append((compilations(), executions()))
                accelerator.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    same(torch.cat([accelerator.gather_for_metrics(tokens) for tokens in loaders[1]]), rows[:9])
    return accelerator.reduce(torch.stack(losses), "mean").tolist(), counts


def trained(device, folder, resume=False, **options):
    import transformers

    counts = []

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.append((compilations(), executions()))

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    rows = [torch.arange(start, start + 6) % WORDS for start in range(8 * STEPS)]
    masks = [(torch.arange(6) < (6 if index % 29 else 4)).long() for index in range(len(rows))]
    data = [
        {"input_ids": row, "attention_mask": mask, "labels": row.where(mask == 1, -100)}
        for row, mask in zip(rows, masks, strict=True)
    ]
    size = 8 // options.get("gradient_accumulation_steps", 1) // int(os.environ["WORLD_SIZE"])
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=0.02,
        num_train_epochs=1,
        per_device_train_batch_size=size,
        logging_steps=1,
        save_steps=6,
        **options,
    )
    assert arguments.device.type == device
    model = transformers.LlamaForCausalLM(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Counting()])
    trainer.train(str(folder / "checkpoint-6") if resume else None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate(data[:12])["eval_loss"]], counts


def on_the_cpu(folder):
    os.environ["USE_TORCH_XLA"] = "0"
    del os.environ["LOCAL_RANK"]
    losses = {run: run("cpu", folder)[0] for run in (trained, accelerated)}
    assert all(min(each) < each[0] - 0.1 for each in losses.values())
    assert not torch.xla.is_initialized()
    return losses


def check_rank(_rank, run, folder, expected, options):
    losses, counts = run("xla", folder, **options)
    same(losses, expected, rtol=1e-3, atol=1e-3)
    assert fallbacks() == []
    if not options.get("resume"):
        # A step is two batches in Accelerate's loop, and one program and its log in the Trainer.
        first, last = counts[SETTLED], counts[-1]
        assert last == (first[0], first[1] + 2 * (STEPS - 1 - SETTLED)), counts


def on_xla(folder, expected, jobs):
    """Forks the ranks of each job, which spares them the imports."""
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    for run, ranks, options in jobs:
        job = run, folder / str(ranks), expected[run], options
        torch_pjrt.launch(check_rank, job, ranks, "fork")


def check(folder, *jobs):
    """A job is a function, its ranks and its options."""
    expected = run_ranks(1, on_the_cpu, backend=None, folder=folder / "cpu")[0]
    run_ranks(1, on_xla, backend=None, timeout=600, folder=folder, expected=expected, jobs=jobs)


def test_accelerate_and_the_trainer_on_two_ranks(tmp_path):
    check(tmp_path, (accelerated, 2, {}), (trained, 2, {}))


@full_only
@pytest.mark.timeout(900)
def test_one_rank_resuming_accumulation_and_sharding(tmp_path):
    sharding = {"fsdp": True, "fsdp_config": {"xla": True}}
    check(
        tmp_path,
        (accelerated, 1, {}),
        (trained, 1, {}),
        (trained, 1, {"resume": True}),
        (trained, 2, sharding),
        (trained, 2, sharding | {"resume": True}),
        (trained, 2, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
    )
