"""The command that joins the ranks' checkpoints."""

import argparse

from torch_xla.distributed.fsdp import consolidate_sharded_model_checkpoints


def main() -> None:
    parser = argparse.ArgumentParser(description="Joins the ranks' checkpoints into one.")
    parser.add_argument("--ckpt_prefix", required=True, help="how the files' paths start")
    parser.add_argument("--ckpt_suffix", default="*.pth", help="a pattern for the rest")
    parser.add_argument("--save_path", default="", help="default: PREFIX_consolidated.pth")
    try:
        _, path = consolidate_sharded_model_checkpoints(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
    print(f"saved {path}")


if __name__ == "__main__":
    main()
