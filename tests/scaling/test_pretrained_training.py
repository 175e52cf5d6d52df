"""A pretrained model, fine-tuned through each library with default arguments, follows the CPU."""

import os

import torch
from support import PRETRAINED, fallbacks, same
from support.ranks import run_ranks

import torch_pjrt

STEPS, BATCH = 4, 4
ROWS = [
    {"input_ids": torch.arange(2000 + 7 * i, 2008 + 7 * i), "labels": i % 2}
    for i in range(STEPS * BATCH)
]
PROBE = ROWS[0]["input_ids"][None]


def load(source=PRETRAINED, **options):
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return AutoModelForSequenceClassification.from_pretrained(
        source, num_hidden_layers=1, **no_dropout, **options
    )


def logits_of(model):
    return model.eval()(PROBE.to(next(model.parameters()).device)).logits


def fit(model, folder, device, resume=None):
    from transformers import Trainer, TrainingArguments

    size = BATCH // int(os.environ["WORLD_SIZE"])
    options = {"logging_steps": 1, "save_steps": STEPS - 1, "use_cpu": device == "cpu"}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=size, learning_rate=1e-3, max_steps=STEPS, **options
    )
    trainer = Trainer(model, arguments, train_dataset=ROWS)
    trainer.train(resume)
    assert next(model.parameters()).device.type == device
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate(ROWS[:8])["eval_loss"]]


def with_the_trainer(folder, device):
    losses = fit(model := load(), folder, device)
    same(logits_of(load(folder, device_map=device)), logits_of(model))
    resumed = fit(load(), folder, device, str(folder / f"checkpoint-{STEPS - 1}"))
    same(resumed, losses, rtol=1e-5, atol=1e-5)
    return losses


def with_lora(folder, device):
    import peft

    model = peft.get_peft_model(load(), peft.LoraConfig(task_type="SEQ_CLS"))
    losses = fit(model, folder, device)
    reloaded = peft.PeftModel.from_pretrained(load(device_map=device), folder)
    same(logits_of(reloaded), logits_of(model))
    same(logits_of(reloaded.merge_and_unload()), logits_of(model))
    return losses


def with_lightning(folder, device):
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = load().train()

        def training_step(self, batch):
            assert self.device.type == device
            losses.append(self.model(**batch).loss)
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    accelerator = "tpu" if device == "xla" else "cpu"
    trainer = lightning.Trainer(accelerator=accelerator, max_epochs=1, default_root_dir=folder)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(ROWS, BATCH))
    reloaded = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    same(logits_of(reloaded.model), logits_of(module.model))
    return [loss.item() for loss in losses]


def run_rank(rank, train, folder, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    losses = train(folder / device, device)
    if device == "cpu":
        assert not torch.xla.is_initialized()
        torch.save(losses, folder / f"losses-{rank}")
    else:
        same(losses, torch.load(folder / f"losses-{rank}"), rtol=1e-3, atol=1e-3)
        assert fallbacks() == []


def follow_the_cpu(folder):
    """Forks the ranks of each job, which spares them the imports."""
    import lightning  # noqa: F401
    import peft  # noqa: F401
    from transformers import BertModel, Trainer  # noqa: F401

    jobs = (with_the_trainer, 1), (with_the_trainer, 2), (with_lora, 1), (with_lightning, 1)
    for index, (train, ranks) in enumerate(jobs):
        for device in ("cpu", "xla"):
            torch_pjrt.launch(run_rank, (train, folder / str(index), device), ranks, "fork")


def test_training_saving_reloading_and_resuming(tmp_path):
    run_ranks(1, follow_the_cpu, backend=None, folder=tmp_path)
