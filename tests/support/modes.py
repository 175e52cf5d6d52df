import torch

MODES = ["lazy", "compiled"]


def in_mode(mode, function):
    if mode == "lazy":
        return function
    return torch.compile(function, backend="openxla", fullgraph=True)
