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


@pytest.mark.filterwarnings("ignore:.*has no xla lowering")
def test_other_samplers_follow_the_device_generator():
    samples = []
    for seed in (4, 4, 5):
        torch.xla.manual_seed(seed)
        samples.append([torch.randperm(50, device="xla"), torch.empty(9, device="xla").cauchy_()])
    same(samples[0], samples[1])
    assert not any(torch.equal(a, b) for a, b in zip(samples[0], samples[2], strict=True))
