"""The same steps in other frameworks: training in JAX, and inference in ONNX Runtime."""

import functools
import importlib
import io
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from models import ADAMW, CausalAttention, Residual, Task
from torch import nn

Array = Any
Weights = dict[nn.Parameter, Array]


class JaxTrainer:
    """Runs the layers of models.py, and its two optimizers, as one jitted and donating function."""

    def __init__(self, task: Task) -> None:
        self._jax = jax = importlib.import_module("jax")
        self._task = task
        self._parameters = list(task.model.parameters())
        self._batch = [jax.numpy.asarray(x.numpy()) for x in (task.inputs, task.targets)]
        weights = [jax.numpy.asarray(each.detach().numpy()) for each in self._parameters]
        moments = 2 if task.optimizer is ADAMW else 1
        self._state = 0, [(w, *(0 * w for _ in range(moments))) for w in weights]
        self._step = jax.jit(self._train, donate_argnums=0)

    def step(self) -> Array:
        self._state, loss = self._step(self._state, *self._batch)
        return loss

    def _train(self, state: Any, inputs: Array, targets: Array) -> tuple[Any, Array]:
        def loss_of(weights: list[Array]) -> Array:
            named = dict(zip(self._parameters, weights, strict=True))
            scores = self._jax.nn.log_softmax(self._apply(named, inputs, self._task.model))
            return -self._jax.numpy.take_along_axis(scores, targets[:, None], 1).mean()

        count, arrays = state
        loss, grads = self._jax.value_and_grad(loss_of)([each[0] for each in arrays])
        update = _adamw if self._task.optimizer is ADAMW else _sgd
        updated = [update(count + 1, grad, *own) for grad, own in zip(grads, arrays, strict=True)]
        return (count + 1, updated), loss

    def _apply(self, weights: Weights, x: Array, layer: nn.Module) -> Array:
        jax = self._jax
        own = {name: weights[each] for name, each in layer.named_parameters(recurse=False)}
        weight, bias = own.get("weight"), own.get("bias", jax.numpy.zeros(1))

        def normalized(*axes: int) -> Array:
            spread = x.var(axes, keepdims=True) + 1e-5
            return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(spread)

        match layer:
            case nn.Sequential():
                return functools.reduce(functools.partial(self._apply, weights), layer, x)
            case Residual():
                return sum(self._apply(weights, x, part) for part in layer.children())
            case nn.Identity():
                return x
            case nn.Linear():
                return x @ own["weight"].T + bias
            case nn.Embedding():
                return own["weight"][x]
            case nn.Conv2d():
                padding = [(each, each) for each in layer.padding]
                return jax.lax.conv(x, weight, layer.stride, padding) + bias[:, None, None]
            case nn.BatchNorm2d():
                return normalized(0, 2, 3) * own["weight"][:, None, None] + bias[:, None, None]
            case nn.LayerNorm():
                return normalized(-1) * weight + bias
            case nn.ReLU():
                return jax.nn.relu(x)
            case nn.GELU():
                return jax.nn.gelu(x, approximate=False)
            case nn.MaxPool2d():
                window = (1, 1, layer.kernel_size, layer.kernel_size)
                return jax.lax.reduce_window(x, -torch.inf, jax.lax.max, window, window, "VALID")
            case nn.AdaptiveAvgPool2d():
                return x.mean((2, 3), keepdims=True)
            case nn.Flatten():
                return jax.lax.collapse(x, layer.start_dim, layer.end_dim % x.ndim + 1)
            case CausalAttention():
                parts = x.reshape(*x.shape[:2], 3, layer.heads, -1).transpose(2, 0, 1, 3, 4)
                return jax.nn.dot_product_attention(*parts, is_causal=True).reshape(
                    *x.shape[:2], -1
                )
        raise NotImplementedError(f"no JAX form of {type(layer).__name__} has been written")


def _sgd(_count: Array, grad: Array, weight: Array, velocity: Array) -> tuple[Array, ...]:
    velocity = 0.9 * velocity + grad
    return weight - 0.01 * velocity, velocity


def _adamw(
    count: Array, grad: Array, weight: Array, mean: Array, square: Array
) -> tuple[Array, ...]:
    mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad * grad
    direction = mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)) ** 0.5 + 1e-8)
    return weight - ADAMW.keywords["lr"] * (direction + 0.01 * weight), mean, square


class OnnxRunner:
    def __init__(self, task: Task) -> None:
        exported = io.BytesIO()
        export: Callable[..., object] = torch.onnx.export
        export(task.model, (task.inputs,), exported, input_names=["inputs"], dynamo=False)
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = runtime.InferenceSession(exported.getvalue(), options)
        self._task = task

    def step(self) -> torch.Tensor:
        (logits,) = self._session.run(None, {"inputs": self._task.inputs.numpy()})
        return F.cross_entropy(torch.from_numpy(logits), self._task.targets)


PEERS: dict[str, Callable[[Task], JaxTrainer | OnnxRunner]] = {
    "jax": JaxTrainer,
    "onnxruntime": OnnxRunner,
}
