"""Runs random programs on the device, and prints each that disagrees with the CPU.

Programs run in forked workers, so that a crash or a hang costs one of them. This process never
runs an op: a child can use neither a device that has started nor autograd's threads.
"""

import argparse
import itertools
import multiprocessing
import multiprocessing.connection
import random
import signal
import sys
import textwrap
import time
import traceback
import warnings
from dataclasses import dataclass

import torch
import torch._dynamo  # A dispatch mode imports it, which would take each worker a second.

from fuzz.generator import generate
from fuzz.judge import constrained_share, judge
from fuzz.program import PRELUDE
from fuzz.shrinker import shrink

BATCH = 250
#: The judge's sharpness is measured on one program in this many, as that takes every run.
SHARE_INTERVAL = 200
TIMEOUT_SECONDS = 120


@dataclass
class Outcome:
    seed: int
    failure: str | None = None
    share: float | None = None


def _report(program, description):
    return f"{program}\n{textwrap.indent(description, '# ')}"


def _judge_in_time(program):
    signal.alarm(TIMEOUT_SECONDS)
    return judge(program)


def _check(program, shrinks):
    if not (mismatch := _judge_in_time(program)):
        return None
    mismatches = {program: mismatch}

    def fails(candidate):
        mismatches[candidate] = found = _judge_in_time(candidate)
        return found and (found.output is None) == (mismatch.output is None)

    program = shrink(program, fails) if shrinks else program
    return _report(program, mismatches[program].description)


def _work(connection, seeds, shrinks):
    """Sends each program before it runs, in case it crashes, and then its `Outcome`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for seed in seeds:
        signal.alarm(TIMEOUT_SECONDS)
        outcome = Outcome(seed)
        try:
            connection.send(program := generate(seed))
            outcome.failure = _check(program, shrinks)
            if seed % SHARE_INTERVAL == 0:
                outcome.share = constrained_share(program)
        except Exception:
            outcome.failure = f"The fuzzer itself failed.\n{traceback.format_exc()}"
        connection.send(outcome)


class Worker:
    def __init__(self, seeds, shrinks):
        self.seeds, self.program = seeds, None
        self.connection, theirs = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_work, args=(theirs, seeds, shrinks), daemon=True)
        self.process.start()
        theirs.close()


def outcomes(seeds, jobs, shrinks):
    """Yields an `Outcome` for each seed."""
    workers = {}

    def start(batch):
        if batch:
            worker = Worker(batch, shrinks)
            workers[worker.connection] = worker

    for _ in range(jobs):
        start(list(itertools.islice(seeds, BATCH)))
    while workers:
        for connection in multiprocessing.connection.wait(workers):
            worker = workers[connection]
            try:
                message = connection.recv()
            except EOFError:
                workers.pop(connection).process.join()
                if worker.seeds:
                    death = f"crash or hang, with exit code {worker.process.exitcode}"
                    yield Outcome(worker.seeds.pop(0), _report(worker.program or "", death))
                start(worker.seeds or list(itertools.islice(seeds, BATCH)))
                continue
            if isinstance(message, Outcome):
                worker.seeds, worker.program = worker.seeds[1:], None
                yield message
            else:
                worker.program = message


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, help="the first program's seed (default: random)")
    parser.add_argument("--programs", type=int, help="how many to run (default: until Ctrl-C)")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run them")
    parser.add_argument("--no-shrink", action="store_true", help="print failures whole")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    first = random.randrange(10**9) if options.seed is None else options.seed
    seeds = itertools.islice(itertools.count(first), options.programs)
    print(f"# Seeds start at {first}. Each program below runs after these lines.\n{PRELUDE}")

    count, failures, shares, start = 0, 0, [], time.monotonic()

    def summarize():
        rate = count / (time.monotonic() - start)
        summary = f"\n# {count} programs, {failures} failed, {rate:.1f} a second."
        if shares:
            share = sum(shares) / len(shares)
            summary += f" In {len(shares)} of them, {share:.0%} of the elements were constrained."
        print(summary, flush=True)

    try:
        for outcome in outcomes(seeds, options.jobs, not options.no_shrink):
            if count and count % 1000 == 0:
                summarize()
            count += 1
            if outcome.share is not None:
                shares.append(outcome.share)
            if outcome.failure:
                failures += 1
                print(f"\n# Seed {outcome.seed}\n{outcome.failure}", flush=True)
    except KeyboardInterrupt:
        pass
    summarize()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
