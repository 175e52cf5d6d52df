"""The tuned CPU kernels against the plain lowerings that other plugins use."""

import torch
import torch.nn.functional as F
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
    for images, channels, size, padding in (
        (2, (33, 70), (7, 9), 1), (1, (130, 32), (3, 151), (2, 0)), (5, (32, 40), (20, 21), 0)
    ):
        image, weight = (images, channels[0], *size), (channels[1], channels[0], 3, 3)
        add(lambda x, w: F.conv2d(x, w, padding=padding), image, weight)
    add(lambda x, w: F.conv2d(x, w, None, 2, 1), (3, 5, 14, 33), (20, 5, 3, 3))
    add(lambda x, w: F.conv2d(x, w, None, 2, 1, groups=5), (3, 5, 14, 33), (5, 1, 3, 3))
    add(lambda x, w: F.conv2d(x.movedim(3, 1), w), (3, 14, 33, 5), (20, 5, 3, 3))
    add(lambda x: F.interpolate(x, (9, 40), mode="bilinear"), (2, 3, 14, 33))
    add(lambda x: x.sort().values[torch.tensor([3, 0, 3])], (5, 300))
    for kind, gates in ((torch.gru, 3), (torch.rnn_tanh, 1)):
        options = False, 1, 0, True, False, False
        layer = lambda x, h, *w: kind(x, h, [each / 3 for each in w], *options)[0]
        add(layer, (6, 5, 7), (1, 5, 9), (9 * gates, 7), (9 * gates, 9))
    attend = F.scaled_dot_product_attention
    add(attend, (2, 2, 1, 9), *[(2, 2, 70, 9)] * 2)
    add(lambda *x: attend(*x, is_causal=True), *[(2, 2, 203, 72)] * 3)
    add(lambda *x: attend(*x, is_causal=True), (1, 2, 70, 8), *[(1, 2, 13, 8)] * 2)
    hidden = (torch.rand(2, 1, 37, 110) < 0.7).index_fill(2, torch.tensor(3), False).to("xla")
    add(lambda *x: attend(*x, hidden, enable_gqa=True), (2, 6, 37, 20), *[(2, 2, 110, 20)] * 2)
    add(lambda x, w, b: F.layer_norm(x + 5, (3, 37), w, b), (300, 3, 37), (3, 37), (3, 37))
    add(lambda x, w: F.batch_norm(x + 5, None, None, w, training=True), (9, 7, 41, 30), (7,))
    add(lambda x: (9 * x).softmax(1), (70, 2500))
    add(lambda x: (9 * x).log_softmax(1), (70, 2500))
    add(torch.mm, (77, 600), (600, 333))
    for optimizer in (torch.optim.Adam, torch.optim.AdamW):
        weight = torch.nn.Parameter(torch.randn(300, 301).to("xla"))
        weight.grad = torch.randn(300, 301).to("xla") + 9
        step = optimizer([weight], 0.1, weight_decay=0.2).step
        for _ in range(3):
            step()
            results.append(weight.detach().clone())
    wide = torch.randn(700, 900).to("xla")
    results += [wide.mean(0), wide.mean(1), wide.mean()]
    wide[3, 5] = torch.nan
    torch.save([result.detach().cpu() for result in (*results, wide.amax(1))], {path!r})
"""
CONVOLUTIONS = ("convolution", "convolution_input_gradient", "convolution_weight_gradient")
KERNELS = (
    *CONVOLUTIONS,
    *(f"grouped_{name}" for name in CONVOLUTIONS),
    *(f"depthwise_{name}" for name in CONVOLUTIONS),
    "add_rows",
    "resample",
    "sort",
    "transpose",
    "thin_attention",
    "matmul",
    "max_pool",
    "unpool",
    "sum",
    "column_sums",
    "maximum",
    *(
        f"{name}{end}"
        for name in ("attention", "layer_norm", "recur", "softmax")
        for end in ("", "_backward")
    ),
    "adam",
    "moments",
    "gradient_sums",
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


def test_a_large_convolution_keeps_infinities():
    def program(device):
        x, w = torch.ones(2, 32, 8, 8), torch.ones(32, 32, 3, 3)
        x[0, 1, 4, 4] = torch.inf
        inputs = [each.to(device).requires_grad_() for each in (x, w)]
        y = F.conv2d(*inputs)
        return y, torch.autograd.grad(y, inputs, y)

    same(program("xla"), program("cpu"))


def test_rows_of_infinities_and_nan_give_the_cpus_softmax():
    x = torch.randn(4, 40)
    x[0, 3], x[1, 5], x[2], x[3, :30] = torch.nan, torch.inf, -torch.inf, -torch.inf
    for function in (torch.softmax, torch.log_softmax):
        same(function(x.to("xla"), 1), function(x, 1))
