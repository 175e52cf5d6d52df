"""For `doctor`: trains a tiny model through each library, and compares with plain SGD."""

import contextlib
import importlib.util
import io
import logging
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_STEPS, _RATE = 3, 0.1


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        #: Where the last step ran, since a library may move the model back afterwards.
        self.ran_on = x.device.type
        return {"loss": self.layer(x).tanh().square().mean()}


def _batches() -> torch.utils.data.DataLoader[Any]:
    rows: Any = [{"x": torch.linspace(-1, 1, 4)}] * _STEPS
    return torch.utils.data.DataLoader(rows)


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), _RATE)


def _loop(model: nn.Module, device: str) -> None:
    optimizer = _sgd(model.to(device))
    for batch in _batches():
        optimizer.zero_grad()
        model(x=batch["x"].to(device))["loss"].backward()
        optimizer.step()


def _through_accelerate(library: Any, model: _Model, _folder: str) -> None:
    accelerator = library.Accelerator()
    prepared, optimizer, batches = accelerator.prepare(model, _sgd(model), _batches())
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(prepared(**batch)["loss"])
        optimizer.step()


def _through_transformers(library: Any, model: _Model, folder: str) -> None:
    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "report_to": []}
    arguments = library.TrainingArguments(
        folder, per_device_train_batch_size=1, max_steps=_STEPS, learning_rate=_RATE, **plain
    )
    library.Trainer(model, arguments, train_dataset=_batches().dataset).train()


def _with_adapters(library: Any, model: _Model) -> Any:
    return library.get_peft_model(model, library.LoraConfig(target_modules=["layer"]))


def _through_peft(library: Any, model: _Model, _folder: str) -> None:
    _loop(_with_adapters(library, model), "xla")


def _through_lightning(library: Any, model: _Model, folder: str) -> None:
    class Module(library.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _sgd(self)

    module = Module()
    module.model = model
    trainer = library.Trainer(accelerator="tpu", devices=1, max_epochs=1, default_root_dir=folder)
    trainer.fit(module, _batches())


TRAININGS: dict[str, Callable[[Any, _Model, str], None]] = {
    "accelerate": _through_accelerate,
    "transformers": _through_transformers,
    "peft": _through_peft,
    "lightning": _through_lightning,
    "pytorch_lightning": _through_lightning,
}


def check_training(name: str) -> str:
    """Says how it went. Raises if the library does, or if the weights are not the CPU's."""
    if name == "transformers" and not importlib.util.find_spec("accelerate"):
        return "has no Trainer without accelerate"
    with contextlib.ExitStack() as stack:
        for silence in (contextlib.redirect_stdout, contextlib.redirect_stderr):
            stack.enter_context(silence(io.StringIO()))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        library = importlib.import_module(name)
        torch.manual_seed(0)
        expected = _Model()
        _loop(_with_adapters(library, expected) if name == "peft" else expected, "cpu")
        torch.manual_seed(0)
        model = _Model()
        TRAININGS[name](library, model, stack.enter_context(tempfile.TemporaryDirectory()))
    weights = model.cpu().state_dict()
    torch.testing.assert_close(weights, expected.state_dict(), rtol=1e-3, atol=1e-3)
    return f"trains on {model.ran_on}, and gets the CPU's weights"
