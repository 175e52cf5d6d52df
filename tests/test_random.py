import pytest
import torch
import torch.nn.functional as F
from support import compilations, fallbacks, same, settle

import torch_pjrt

COUNT = 200_000


def draws(**options):
    return [torch.rand(5, device="xla", **options), torch.randn(5, device="xla", **options)]


def test_manual_seed_fixes_the_stream():
    torch.manual_seed(7)
    first = draws()
    torch.manual_seed(7)
    same(draws(), first)
    assert not torch.equal(draws()[0], first[0])
    torch.manual_seed(8)
    assert not torch.equal(draws()[0], first[0])


def test_a_sample_is_fixed_at_the_call():
    torch.manual_seed(1)
    torch.rand(9, device="xla")
    expected = torch.rand(9, device="xla")
    torch.manual_seed(1)
    torch.rand(9, device="xla").cpu()
    actual = torch.rand(9, device="xla")
    torch.manual_seed(2)
    same(actual, expected, rtol=0, atol=0)


def test_generators_are_separate_and_can_be_restored():
    generator = torch.Generator("xla").manual_seed(5)
    draws(generator=generator)
    state, default_state, cpu_state = (
        generator.get_state(),
        torch.xla.get_rng_state(),
        torch.get_rng_state(),
    )
    assert state.view(torch.int64).tolist() == [5, 8]
    expected = draws(generator=generator)
    same(draws(generator=torch.Generator("xla").set_state(state)), expected)
    assert torch.equal(torch.xla.get_rng_state(), default_state)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_cpu_generator_is_refused():
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.empty(3, device="xla").uniform_(generator=torch.Generator())


@pytest.mark.parametrize(
    ("fill", "cdf"),
    [
        (lambda x: x.uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda x: x.normal_(2, 3), torch.distributions.Normal(2, 3).cdf),
    ],
    ids=["uniform", "normal"],
)
def test_distributions(fill, cdf):
    first, second = (fill(torch.empty(COUNT, device="xla")).cpu() for _ in range(2))
    kolmogorov_distance = (cdf(first.sort().values) - torch.arange(COUNT) / COUNT).abs().max()
    assert kolmogorov_distance < 2 / COUNT**0.5
    correlations = torch.corrcoef(torch.stack([first, second, first.roll(1)]))[0, 1:]
    assert correlations.abs().max() < 4 / COUNT**0.5


def test_integers_cover_their_range_evenly():
    counts = (torch.randint(-2, 3, (COUNT,), device="xla").cpu() + 2).bincount()
    same(counts / COUNT, torch.full((5,), 0.2), rtol=0.02, atol=0)


@pytest.mark.parametrize("dropout", [F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]])
def test_dropout_draws_a_fresh_mask_without_compiling(dropout):
    x = torch.ones(COUNT).to("xla").requires_grad_()
    masks = []
    for step in range(3):
        if step == 1:
            settle()
        x.grad = None
        y = dropout(x, 0.25)
        y.sum().backward()
        torch_pjrt.sync()
        same(x.grad, y)
        masks.append(y.cpu() != 0)
        assert masks[-1].float().mean() == pytest.approx(0.75, abs=0.005)
        assert y.cpu().max().item() == pytest.approx(4 / 3)
    assert (masks[1] == masks[2]).float().mean() == pytest.approx(0.625, abs=0.005)
    assert (compilations(), fallbacks()) == (0, [])


D = torch.distributions
# Each takes a function that puts a parameter on the device.
DISTRIBUTIONS = {
    "beta": lambda t: D.Beta(t(0.5), t(2.0)),
    "binomial": lambda t: D.Binomial(t(20.0), t(0.7)),
    "rare binomial": lambda t: D.Binomial(t(1000.0), t(0.001)),
    "categorical": lambda t: D.Categorical(t([0.1, 0.0, 0.6, 0.3])),
    "cauchy": lambda t: D.Cauchy(t(1.0), t(2.0)),
    "exponential": lambda t: D.Exponential(t(3.0)),
    "gamma": lambda t: D.Gamma(t(4.0), t(2.0)),
    "small gamma": lambda t: D.Gamma(t(0.3), t(1.0)),
    "normal": lambda t: D.Normal(t(1.0), t(2.0)),
    "poisson": lambda t: D.Poisson(t(0.4)),
    "large poisson": lambda t: D.Poisson(t(300.0)),
}
SAMPLERS = {
    name: lambda device, make=make: make(lambda x: torch.tensor(x, device=device)).sample((COUNT,))
    for name, make in DISTRIBUTIONS.items()
} | {
    "geometric": lambda device: torch.empty(COUNT, device=device).geometric_(0.3),
    "log-normal": lambda device: torch.empty(COUNT, device=device).log_normal_(1, 0.5),
    "any byte": lambda device: torch.empty(COUNT, device=device, dtype=torch.uint8).random_(),
    "complex": lambda device: torch.randn(COUNT, device=device, dtype=torch.cfloat).abs(),
    "rrelu": lambda device: F.rrelu(-torch.ones(COUNT, device=device), training=True),
    "second pick": lambda device: (
        torch.arange(4.0, device=device).expand(COUNT, 4).multinomial(2)[:, 1]
    ),
    "displacement": lambda device: torch.randperm(COUNT, device=device).diff(),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_are_distributed_as_the_cpus(name):
    ours, theirs = (SAMPLERS[name](device).cpu().sort().values for device in ("xla", "cpu"))
    below = [torch.searchsorted(each, theirs, right=True) for each in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() / COUNT < 3 / COUNT**0.5
    assert fallbacks() == []


def test_fork_rng_restores_the_device_generator():
    with torch.random.fork_rng(device_type="xla"):
        inside = torch.randperm(50, device="xla")
    same(torch.randperm(50, device="xla"), inside)
    same(inside.sort().values, torch.arange(50))
