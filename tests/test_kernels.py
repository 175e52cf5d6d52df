"""The tuned CPU kernels against the plain lowerings that other plugins use."""

import torch
from support import run_python, same

PROGRAM = """
    import torch, torch.nn.functional as F
    torch.manual_seed(0)
    shapes = [(7, 4, 30, 30), (6, 2, 3, 3), (700, 900)]
    x, w, wide = (torch.randn(shape).to("xla").requires_grad_() for shape in shapes)
    y = F.conv2d(x, w, stride=(1, 2), padding=1, groups=2)
    y.tanh().mean().backward()
    holed = wide.detach().clone()
    holed[3, 5] = torch.nan
    results = [y, x.grad, w.grad, x.mean((0, 2, 3)), holed.amax(1)]
    results += [wide.mean(0), wide.mean(1), wide.mean()]
    torch.save([result.detach().cpu() for result in results], {path!r})
"""


def test_kernels_give_the_plain_lowerings_results(tmp_path):
    results = {}
    for setting in ("on", "off"):
        path, dump = tmp_path / f"{setting}.pt", tmp_path / setting
        run_python(
            PROGRAM.format(path=str(path)),
            TORCH_PJRT_CPU_KERNELS=setting,
            XLA_FLAGS=f"--xla_dump_to={dump}",
        )
        programs = "".join(file.read_text() for file in dump.glob("*before_optimizations.txt"))
        for kernel in (
            "convolution",
            "convolution_input_gradient",
            "convolution_weight_gradient",
            "sum",
            "maximum",
        ):
            assert (f'"torch_pjrt.{kernel}"' in programs) == (setting == "on")
        results[setting] = torch.load(path)
    same(results["on"], results["off"])
