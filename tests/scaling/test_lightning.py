"""Lightning and Fabric use the device when it is named, and only then."""

import sys
import warnings
from pathlib import Path

import torch
from following import SETTLED, STEPS, Model, batch, reference, sgd
from support import (
    ROOT,
    compilations,
    executions,
    fallbacks,
    full_only,
    run_command,
    same,
    torchrun,
)


def loader(ranks):
    rows = torch.cat([batch(step) for step in range(STEPS)])
    return torch.utils.data.DataLoader(rows, len(batch(0)) // ranks)


def check(losses, counts, tolerance=1e-4):
    same(losses, [loss.item() for loss in reference()], rtol=tolerance, atol=tolerance)
    first = counts[SETTLED - 1]
    assert counts[-1] == (first[0], first[1] + STEPS - SETTLED), counts
    assert fallbacks() == []


def fit(lightning, device, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses, self.counts = Model(), [], []

        def training_step(self, tokens):
            loss = self.model(tokens)
            self.losses.append(loss.detach())
            return loss

        def on_train_batch_end(self, *_):
            self.counts.append((compilations(), executions()))

        def on_train_end(self):
            assert self.device.type == device
            if device == "xla":
                losses = self.trainer.strategy.reduce(torch.stack(self.losses))
                check(losses.tolist(), self.counts)

        def train_dataloader(self):
            ranks, rows = self.trainer.world_size, loader(1).dataset
            sampler = torch.utils.data.DistributedSampler(rows, ranks, self.global_rank, False)
            return torch.utils.data.DataLoader(rows, 8 // ranks, sampler=sampler)

        def configure_optimizers(self):
            return sgd(self.parameters())

    module = Module()
    trainer = lightning.Trainer(max_epochs=1, **options)
    trainer.fit(module)
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    same(saved, module.state_dict())
    assert not torch.equal(module.model.gain.cpu(), Model().gain)


def train_with_fabric(fabric):
    if "FSDP" in type(fabric.strategy).__name__:
        model = fabric.setup_module(Model())
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
    else:
        model = Model()
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
    losses, counts = [], []
    for tokens in fabric.setup_dataloaders(loader(fabric.world_size)):
        optimizer.zero_grad()
        loss = model(tokens)
        fabric.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
        counts.append((compilations(), executions()))
    check(fabric.all_reduce(torch.stack(losses)).tolist(), counts)
    assert fabric.broadcast("long" * 99 if fabric.is_global_zero else None) == "long" * 99


def two_ranks():
    """Lightning forks, which must come before any use of the device, and any backward pass."""
    import lightning
    from following import Block
    from lightning.fabric.strategies import XLAFSDPStrategy

    fit(lightning, "xla", accelerator="tpu", devices=2)
    for strategy in ("auto", XLAFSDPStrategy(auto_wrap_policy={Block})):
        lightning.Fabric(accelerator="tpu", devices=2, strategy=strategy).launch(train_with_fabric)


def one_rank():
    import lightning
    import pytorch_lightning

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*TPU")
        fit(lightning, "cpu")
    assert not torch.xla.is_initialized()
    fit(pytorch_lightning, "xla", accelerator="tpu", devices=1)
    assert lightning.Fabric().device.type == "cpu"
    assert isinstance(
        pytorch_lightning.Trainer().accelerator, pytorch_lightning.accelerators.CPUAccelerator
    )
    fabric = lightning.Fabric(accelerator="tpu", devices=1, precision="bf16-true")
    layer = fabric.setup(torch.nn.Linear(2, 2))
    assert layer(torch.ones(2, device="xla")).is_xla
    assert layer.weight.dtype == torch.bfloat16


def under_torchrun():
    import lightning

    fit(lightning, "xla", accelerator="tpu")
    lightning.Fabric(accelerator="tpu").launch(train_with_fabric)


def run_in(folder, function, ranks=None):
    """In a plain process, since the ranks of run_ranks count as launched already."""
    code = f"import os, {__name__} as m; os.chdir({str(folder)!r}); m.{function.__name__}()"
    paths = f"{ROOT / 'tests'}:{Path(__file__).parent}"
    command, environment = [sys.executable, "-c", code], {"PYTHONPATH": paths}
    if ranks:
        torchrun(ranks, "--no-python", *command, environment=environment)
    else:
        run_command(command, environment)


@full_only
def test_two_ranks(tmp_path):
    run_in(tmp_path, two_ranks)


def test_one_rank_and_runs_that_never_asked(tmp_path):
    run_in(tmp_path, one_rank)


@full_only
def test_under_torchrun(tmp_path):
    run_in(tmp_path, under_torchrun, ranks=2)
