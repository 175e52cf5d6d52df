"""The extension works only with the release of torch that it was compiled against."""

import torch

from torch_pjrt._built_with import TORCH_VERSION


def check() -> None:
    installed = torch.__version__.partition("+")[0]
    if installed != TORCH_VERSION:
        raise ImportError(
            f"torch-pjrt was built for torch {TORCH_VERSION}, but torch {installed} is installed. "
            "Rebuild it from its source folder with `pip install scikit-build-core && "
            "pip install --no-build-isolation --force-reinstall --no-deps .`"
        )
