"""Not built: the command raises when it is run."""

from torch_xla.distributed import fsdp

if __name__ == "__main__":
    fsdp.consolidate_sharded_model_checkpoints()
