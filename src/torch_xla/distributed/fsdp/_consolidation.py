"""Joins the ranks' state dicts into one that the unwrapped model loads."""

import glob
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

WRAPPERS = ("_fsdp_wrapped_module", "_fpw_module")

State = Mapping[str, torch.Tensor]


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[State], shard_metadata: Mapping[str, Any]
) -> OrderedDict[str, torch.Tensor]:
    """The state dicts come in the order of their ranks."""
    if len(state_dict_list) != shard_metadata["world_size"]:
        raise ValueError(
            f"expected the shards of {shard_metadata['world_size']} ranks, "
            f"got {len(state_dict_list)}"
        )
    whole = OrderedDict()
    for key, value in state_dict_list[0].items():
        name = ".".join(part for part in key.split(".") if part not in WRAPPERS)
        is_sharded = key in shard_metadata["shard_info"]
        whole[name] = torch.cat([state[key] for state in state_dict_list]) if is_sharded else value
    return whole


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str | os.PathLike[str],
    ckpt_suffix: str = "*.pth",
    save_path: str | os.PathLike[str] = "",
    save_model: bool = True,
) -> tuple[OrderedDict[str, torch.Tensor], str | None]:
    """Each rank's file holds "model" and "shard_metadata". Returns the whole, and where it went."""
    prefix = os.fspath(ckpt_prefix)
    target = os.fspath(save_path) or f"{prefix}_consolidated.pth"
    paths = [path for path in glob.glob(glob.escape(prefix) + ckpt_suffix) if path != target]
    if not paths:
        raise FileNotFoundError(f"no checkpoint matches {prefix}{ckpt_suffix}")
    shards = [torch.load(path, map_location="cpu") for path in paths]
    for path, shard in zip(paths, shards, strict=True):
        if not isinstance(shard, dict) or not {"model", "shard_metadata"} <= shard.keys():
            raise ValueError(f'expected "model" and "shard_metadata" in {path}')
    shards.sort(key=lambda shard: shard["shard_metadata"]["rank"])
    metadata = shards[0]["shard_metadata"]
    found = [shard["shard_metadata"]["rank"] for shard in shards]
    if found != list(range(metadata["world_size"])):
        raise ValueError(
            f"expected a file from each of {metadata['world_size']} ranks in "
            f"{prefix}{ckpt_suffix}, got ranks {found}"
        )
    whole = consolidate_sharded_state_dicts([shard["model"] for shard in shards], metadata)
    if save_model:
        torch.save({"model": whole}, target)
    return whole, target if save_model else None
