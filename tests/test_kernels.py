"""The tuned CPU kernels against the plain lowerings that other plugins use."""

import torch
from support import run_python, same

PROGRAM = """
    import random, torch, torch.nn.functional as F
    torch.manual_seed(0)
    random.seed(0)
    results = []

    def add(function, *shapes):
        inputs = [torch.randn(shape).to("xla").requires_grad_() for shape in shapes]
        y = function(*inputs)
        results.extend([y, *torch.autograd.grad(y, inputs, torch.randn(y.shape).to("xla"))])

    add(lambda x, w: F.conv2d(x, w, None, (1, 2), 1, groups=2), (7, 4, 30, 30), (6, 2, 3, 3))
    add(lambda x, w: F.conv2d(x, w, padding=1), (9, 140, 7, 7), (70, 140, 3, 3))
    add(lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), (2, 5, 9, 8), (5, 3, 3, 3))
    with_ties = lambda x: x.round().detach() + (x - x.detach())
    add(lambda x: F.max_pool2d(with_ties(x), 3, 2, 1, (1, 2), ceil_mode=True), (9, 40, 23, 30))
    add(lambda a, b: a @ b, (1200, 1030), (1030, 70))
    for _ in range(8):
        rank, size = random.randint(1, 3), lambda most: random.randint(1, most)
        options = [[size(3) - low for _ in range(rank)] for low in (0, 1, 0)]
        image = [size(3), size(9), *(6 + size(60 // rank**2) for _ in range(rank))]
        weight = [size(40), image[1], *(size(3) for _ in range(rank))]
        add(lambda x, w: getattr(F, f"conv{{rank}}d")(x, w, None, *options), image, weight)
        batch, rows, depth, columns = size(3), size(150), size(150), size(150)
        add(lambda a, b: a.mT @ b.mT, (batch, depth, rows), (batch, columns, depth))
    wide = torch.randn(700, 900).to("xla")
    results += [wide.mean(0), wide.mean(1), wide.mean()]
    wide[3, 5] = torch.nan
    torch.save([result.detach().cpu() for result in (*results, wide.amax(1))], {path!r})
"""
CONVOLUTIONS = ("convolution", "convolution_input_gradient", "convolution_weight_gradient")
KERNELS = (
    *CONVOLUTIONS,
    *(f"grouped_{name}" for name in CONVOLUTIONS),
    "product",
    "max_pool",
    "unpool",
    "sum",
    "maximum",
)
SETTINGS = {
    "plain": {"TORCH_PJRT_CPU_KERNELS": "off"},
    "tuned": {},
    "narrow": {"ATEN_CPU_CAPABILITY": "avx2"},
}


def test_kernels_give_the_plain_lowerings_results(tmp_path):
    results = {}
    for name, setting in SETTINGS.items():
        path, dump = tmp_path / f"{name}.pt", tmp_path / name
        run_python(PROGRAM.format(path=str(path)), XLA_FLAGS=f"--xla_dump_to={dump}", **setting)
        programs = "".join(file.read_text() for file in dump.glob("*before_optimizations.txt"))
        for kernel in KERNELS:
            assert (f'"torch_pjrt.{kernel}"' in programs) == (name != "plain")
        results[name] = torch.load(path)
    for name in ("tuned", "narrow"):
        for actual, expected in zip(results[name], results["plain"], strict=True):
            # Long sums, taken in another order.
            same(actual, expected, rtol=0, atol=1e-5 * max(1, expected.nan_to_num().abs().max()))
