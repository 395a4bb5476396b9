"""Measuring time and memory, for all the benchmarks."""

import argparse
import threading
import time

import psutil
import torch


def timed(work, repeats=1):
    """What `work` returns, and the least time that it took."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        found = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return found, min(seconds)


def with_peak(work):
    """What `work` returns, and the resident memory of the process before it and at its most, in bytes."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return work(), seen[0], max(seen)
    finally:
        done.set()


def parser(description, parts):
    """Arguments that choose among a benchmark's `parts`, which by default all run."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--only", nargs="+", choices=parts, default=parts)
    return made
