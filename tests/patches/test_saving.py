"""Saving, copying and storages are as on the CPU."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from needed import COVERED, needs, without
from support import compilations, run_python, same, settle
from support.ranks import run_ranks
from torch import nn


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def family(device):
    table = torch.arange(12.0).view(3, 4).to(device)
    return [table, table[1], table.t()[1:], table.view(torch.int32)[2]]


def check_aliases(copied):
    expected = family("cpu")
    for tensors in (copied, expected):
        tensors[0].neg_()
    assert all(each.is_xla for each in copied)
    assert [x.stride() for x in copied] == [x.stride() for x in expected]
    same(copied, expected)


@needs("save_tensors_with_their_storage")
def test_saved_views_share_their_storage():
    check_aliases(torch.load(saved(family("xla"))))
    check_aliases([copy.copy(each) for each in family("xla")])


@needs("deep_copy_tensors_with_their_storage")
def test_deep_copies_of_views_share_a_new_storage():
    original = family("xla")
    check_aliases(copy.deepcopy(original))
    same(original, family("cpu"))


def test_a_file_with_views_and_gradients_opens_without_the_package(tmp_path):
    weight = nn.Parameter(torch.ones(2, device="xla"))
    torch.save([weight, (weight * 3).sum(), *family("xla")], tmp_path / "file")
    assert [x.requires_grad for x in torch.load(tmp_path / "file")[:3]] == [True, True, False]
    assert torch.load(tmp_path / "file", lambda storage, _: storage)[1].is_cpu
    done = run_python(
        f"""
        import torch
        _, loss, table, row, *_ = torch.load({str(tmp_path / "file")!r}, map_location="cpu")
        table += 1
        print(loss.item(), row.tolist())
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert done.stdout == "6.0 [5.0, 6.0, 7.0, 8.0]\n"


def test_loaded_tensors_need_no_program_of_their_own():
    x = torch.randn(3, 5).to("xla")
    expected = (x.sin() * x).cpu()
    loaded = torch.load(saved(x))
    settle()
    same(loaded.sin() * loaded, expected)
    assert compilations() == 0


@needs("load_tensors_saved_by_value")
def test_files_of_the_first_format_open():
    torch._weights_only_unpickler._get_allowed_globals.cache_clear()
    loss = torch.ones(2, device="xla", requires_grad=True) * 3
    with without("save_tensors_with_their_storage"):
        old = saved(loss).getvalue()
    for location, device in ((None, "xla"), ("cpu", "cpu"), (lambda storage, _: storage, "cpu")):
        loaded = torch.load(io.BytesIO(old), location)
        assert (loaded.device.type, loaded.requires_grad) == (device, True)
        same(loaded, loss)


@needs("construct_storages")
def test_storages_are_made_and_cloned():
    x = torch.arange(3.0).to("xla")
    clone = x.untyped_storage().clone()
    x.zero_()
    same(torch.empty(0, device="xla").set_(clone), torch.arange(3.0))
    assert torch.UntypedStorage([1, 2], device="xla").tolist() == [1, 2]


@needs("resize_storages")
def test_storages_are_resized():
    x = torch.arange(3.0).to("xla")
    assert x.untyped_storage().resize_(16).nbytes() == 16
    same(x, torch.arange(3.0))


def swap_bytes():
    for device in ("xla", "cpu"):
        x = torch.tensor([1, 2], dtype=torch.int16).to(device)
        x.untyped_storage().byteswap(torch.int16)
        assert x.tolist() == [256, 512]


def pickle_and_save_in_the_older_form():
    check_aliases(torch.load(saved(family("xla"), _use_new_zipfile_serialization=False)))
    same(pickle.loads(pickle.dumps(family("xla"))), family("cpu"))


def passes_without(name, scenario):
    with without(name):
        try:
            scenario()
        except Exception:
            return False
    return True


THROUGH_THE_ADDRESS = {
    "swap_bytes_of_storages": swap_bytes,
    "pickle_storages": pickle_and_save_in_the_older_form,
}
COVERED.update(THROUGH_THE_ADDRESS)


@pytest.mark.parametrize(("name", "scenario"), THROUGH_THE_ADDRESS.items())
def test_methods_that_would_use_the_address(name, scenario):
    scenario()
    options = {"backend": None, "may_die": [0]}
    assert not run_ranks(1, passes_without, **options, name=name, scenario=scenario)[0]


@needs("exchange_dlpack_by_copying")
def test_dlpack():
    x = torch.arange(4.0).to("xla") * 2
    assert np.from_dlpack(x).tolist() == [0, 2, 4, 6]
    assert torch.from_dlpack(np.ones(2), device="xla").is_xla
    with pytest.raises(BufferError, match="copy=False"):
        x.__dlpack__(copy=False)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.scale = nn.Conv1d(2, 2, 3), torch.tensor([[2.0], [3.0]])

    def forward(self, x):
        y = self.convolution(x) * self.scale
        y[y < 0] = 0.5
        return y


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs("load_scripts_onto_the_device")
def test_torchscript():
    model, x, y = Scaled(), torch.randn(1, 2, 5), torch.randn(1, 2, 5)
    file = io.BytesIO(torch.jit.script(model).save_to_buffer())
    same(torch.jit.load(file, "xla")(x.to("xla")), model(x))
    traced = torch.jit.trace(copy.deepcopy(model.convolution).to("xla"), x.to("xla"))
    same(torch.jit.load(io.BytesIO(traced.save_to_buffer()))(y.to("xla")), model.convolution(y))
