"""torch.distributed.checkpoint saves on some ranks, and resumes on others or on the CPU."""

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from following import STEPS, Model, adamw, reference, sharded, tensor_parallel, train
from support import fallbacks, same
from support.ranks import run_ranks
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh

SAVED_AT = 3


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder):
    mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("data", "tensor"))
    model = sharded(tensor_parallel(Model(), mesh["tensor"]), mesh["data"])
    optimizer, group = adamw(model.parameters()), mesh.get_group("data")
    list(train(model, optimizer, range(SAVED_AT), group=group))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "now")
    saving = dcp.async_save(state_of(model, optimizer), checkpoint_id=folder / "later")
    list(train(model, optimizer, [SAVED_AT], group=group))  # This must not reach the files.
    saving.result()
    assert fallbacks() == []


def resume(folder, device):
    model = sharded(Model(seed=1)) if device == "xla" else Model(seed=1)
    optimizer = adamw(model.parameters())
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder, no_dist=device == "cpu")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    losses = list(train(model, optimizer, range(SAVED_AT, STEPS), device))
    same(losses, reference(adamw)[SAVED_AT:], rtol=1e-4, atol=1e-4)


def test_four_ranks_save_and_two_or_the_cpu_resume(tmp_path):
    run_ranks(4, save, folder=tmp_path)
    run_ranks(2, resume, folder=tmp_path / "later", device="xla")
    resume(tmp_path / "now", "cpu")


def exchange_whole_states():
    model, wanted = sharded(Model(seed=1)), Model().state_dict()
    from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, dict(wanted) if dist.get_rank() == 0 else {}, options=from_first)
    to_first = StateDictOptions(full_state_dict=True, cpu_offload=True)
    same(get_model_state_dict(model, options=to_first), wanted if dist.get_rank() == 0 else {})


def test_a_whole_state_goes_from_the_first_rank_and_back():
    run_ranks(2, exchange_whole_states)
