"""PyTorch's own machinery, with nothing changed but the device."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import compilations, counter, fallbacks, run_python, same, settle
from torch import nn


def agree(program, **tolerances):
    outcomes = []
    for device in ("xla", "cpu"):
        torch.manual_seed(0)
        outcomes.append(program(device))
    same(*outcomes, **tolerances)
    assert fallbacks() == []


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def test_moving_and_copying_a_module_keep_its_ties():
    model = tied()
    weight = model[0].weight
    assert model.to("xla")[2].weight is weight
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other[0].weight is other[2].weight
        assert other[0].weight.is_xla
        same(other.state_dict(), model.state_dict())
    assert model.cpu()[2].weight is weight


def test_saved_files_open_without_the_package(tmp_path):
    model = tied().to("xla")
    file = tmp_path / "model.pt"
    torch.save(model.state_dict(), file)
    same(torch.load(file), model.state_dict())
    assert torch.load(file)["1.bias"].is_xla
    done = run_python(
        f"""
        import sys, torch
        print(torch.load({str(file)!r}, map_location="cpu")["0.weight"].tolist())
        assert "torch_pjrt" not in sys.modules
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert done.stdout.strip() == str(model[0].weight.tolist())


def test_safetensors(tmp_path):
    model, other = tied().to("xla"), tied().to("xla")
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(other, tmp_path / "model", device="xla")
    same(other.state_dict(), model.state_dict())


def test_printing():
    x = torch.randn(40, 50)
    assert repr(x.to("xla") * 2) == repr(x * 2)[:-1] + ",\n       device='xla:0')"


def test_channels_last():
    def program(device):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
        model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
        y = model(torch.randn(2, 3, 8, 8).to(device, memory_format=torch.channels_last))
        y.sin().sum().backward()
        return y, y.stride(), layers[0].weight.grad, layers[0].weight.grad.stride()

    agree(program, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", [None, "openxla"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_on_the_cpu(dtype, backend):
    def program(device):
        layer, x = nn.Linear(8, 8).to(device), torch.randn(2, 2, 8, 8).to(device)

        def forward(x):
            with torch.autocast(device, dtype):
                y = layer(x)
                mixed = F.scaled_dot_product_attention(y, x, x)
                return y, y.softmax(-1), torch.cat([x, y]), mixed, F.mse_loss(mixed, y)

        results = (
            torch.compile(forward, backend=backend) if backend and device == "xla" else forward
        )(x)
        results[-1].backward()
        return results, layer.weight.grad

    agree(program, rtol=3e-2, atol=3e-2)


def test_double_backward():
    def program(device):
        model = nn.Sequential(
            nn.Conv1d(2, 3, 3), nn.GroupNorm(1, 3), nn.Softplus(), nn.Linear(4, 1)
        )
        x = torch.randn(4, 2, 6).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model.to(device)(x).sum(), x, create_graph=True)
        slope.norm().backward()
        return x.grad, model[0].weight.grad

    agree(program, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_one_loop_and_has_second_derivatives(kind):
    def program(device):
        model = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True).to(device)
        x = torch.randn(2, 50, 3).to(device).requires_grad_()
        results = model(x)
        results[0].sin().sum().backward()
        small = kind(3, 2).to(device)
        (slope,) = torch.autograd.grad(small(x[:, :2])[0].sum(), x, create_graph=True)
        slope.norm().backward()
        return results, x.grad, [p.grad for p in (*model.parameters(), *small.parameters())]

    agree(program, rtol=1e-4, atol=1e-4)
    assert (counter("xla::recur"), counter("xla::recur_backward")) == (5, 4)


def test_function_transforms():
    def program(device):
        w, xs = torch.randn(3, 3).to(device), torch.randn(4, 3).to(device)

        def loss(w, x):
            return F.elu(w @ x).logsumexp(0)

        return (
            torch.func.vmap(torch.func.grad(loss), (None, 0))(w, xs),
            torch.func.hessian(loss)(w, xs[0]),
            torch.func.jvp(lambda x: x.sin() * w[0], (xs,), (xs,)),
            torch.func.functionalize(lambda x: x.clone()[0].add_(1))(xs),
        )

    agree(program)


@torch.library.custom_op("torch_pjrt_tests::anywhere", mutates_args=())
def anywhere(x: torch.Tensor) -> torch.Tensor:
    return x.cos() + 1


@torch.library.custom_op("torch_pjrt_tests::with_numpy", mutates_args=["x"], device_types="cpu")
def with_numpy(x: torch.Tensor) -> None:
    x.numpy()[:] *= 2


@pytest.mark.filterwarnings("ignore:.*has no xla lowering")
def test_custom_ops_are_recorded_unless_they_are_the_cpus_alone():
    x = anywhere(torch.zeros(3, device="xla"))
    with_numpy(x[1:])
    same(x, torch.tensor([2.0, 4, 4]))
    assert (counter("xla::cos"), counter("torch_pjrt_tests::with_numpy")) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes|pin_memory)")
def test_data_loader_workers():
    total = torch.zeros(2, device="xla") + 1
    data = torch.arange(20.0).view(10, 2)
    for batch in torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=2, pin_memory=True):
        total += batch.to("xla", non_blocking=True).sum(0)
    same(total, data.sum(0) + 1)


def test_threads_train_side_by_side():
    def train(device, seed):
        w = (
            torch.randn(6, generator=torch.Generator().manual_seed(seed))
            .to(device)
            .requires_grad_()
        )
        for _ in range(10):
            (grad,) = torch.autograd.grad(F.mish(w).square().sum(), w)
            w.data -= 0.1 * grad
        return w.tolist()

    with ThreadPoolExecutor(4) as pool:
        same(
            list(pool.map(train, ["xla"] * 4, range(4))),
            [train("cpu", s) for s in range(4)],
            rtol=1e-5,
            atol=1e-6,
        )


def test_ops_sized_by_their_data():
    def program(device):
        x = torch.randint(5, (6, 7)).to(device)
        y = x.float()
        y[:, x[0] > 2] = -1
        y[x == 1] = x[x == 1] * 2.5
        return y, x.nonzero(), x.unique(return_inverse=True, return_counts=True), x[x[:, 0] > 1, 2:]

    agree(program)


def test_a_decomposition_runs_once_for_a_signature():
    x = torch.randn(7)
    for _ in range(3):
        same(F.softplus(x.to("xla"), beta=1.25), F.softplus(x, beta=1.25))
    assert (counter("xla::softplus"), counter("xla::log1p")) == (3, 1)


def test_a_growing_sequence_does_not_recompile_the_model():
    def generate(device):
        table = torch.randn(50, 50).to(device)
        tokens = torch.tensor([[1, 2, 3], [4, 5, 6]], device=device)
        for step in range(16):
            if step == 6:
                settle()
            window = F.pad(tokens, (0, 20 - tokens.shape[1])).float().mean(1, keepdim=True)
            scores = (table[tokens[:, -1]] + window).sin()
            tokens = torch.cat([tokens, scores.argmax(1, keepdim=True)], 1)
            assert (tokens[:, -1] >= 0).all()
        assert compilations() == 0
        return tokens

    agree(generate)


def test_a_linear_layer_rounds_a_batch_of_sequences_once():
    # The product is 257, which bfloat16 would round to 256 before the bias took that away.
    given = torch.ones(2, 3, 2), torch.tensor([[256.0, 1]]), torch.tensor([-256.0])
    agree(lambda device: F.linear(*(each.to(device, torch.bfloat16) for each in given)))
