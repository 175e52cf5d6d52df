"""How recording, a step and warm-up grow when the deep narrow decoder gets ten times the layers."""

import contextlib
import statistics
from functools import partial

import trainer
from models import deep_narrow_decoder
from steps import ROUNDS, print_table

DEPTHS = (12, 120)


def measure(mode: str) -> list[list[float]]:
    """For each depth: milliseconds to record, milliseconds a step, and seconds to warm up."""
    with contextlib.ExitStack() as stack:
        tasks = [partial(deep_narrow_decoder, depth) for depth in DEPTHS]
        workers = [stack.enter_context(trainer.worker(task, mode)) for task in tasks]
        warm_ups = [worker.submit(trainer.warm_up).result().seconds for worker in workers]
        records: list[list[float]] = [[] for _ in DEPTHS]
        steps: list[list[float]] = [[] for _ in DEPTHS]
        for _ in range(ROUNDS):
            for i, worker in enumerate(workers):
                records[i].append(1e3 * worker.submit(trainer.seconds_to_record).result())
                steps[i].append(1e3 * worker.submit(trainer.seconds_per_step, 5).result())
    return [
        [statistics.median(records[i]), statistics.median(steps[i]), warm_ups[i]]
        for i in range(len(DEPTHS))
    ]


def main() -> None:
    rows = {}
    for mode in ("lazy", "openxla"):
        pairs = zip(*measure(mode), strict=True)
        rows[mode] = [f"{low:.1f} to {high:.1f}, {high / low:.1f}x" for low, high in pairs]
    print_table("12 to 120 layers", ["Recording, ms", "Step, ms", "Warm-up, s"], rows)


if __name__ == "__main__":
    main()
