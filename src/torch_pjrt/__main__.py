import argparse
import sys

from torch_pjrt.debug import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_pjrt")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="describe the installation, and check that it works")
    parser.parse_args()
    return 0 if doctor.examine() else 1


if __name__ == "__main__":
    sys.exit(main())
