import pytest
import torch
from support import settle


@pytest.fixture(autouse=True)
def _fresh_device():
    torch.manual_seed(0)
    settle()
