"""Time and peak memory of reading 100,000 and 1,000,000 rows: python -m benchmarks.loading

Needs Linux. Each reading has a process of its own, and memory is the rise of its peak RSS.
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from node_train.identification.readers import Source, read_series

SIZES = (100_000, 1_000_000)
REPEATS = 3


def write(folder, form, rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 3)).round(5), columns=["x", "y", "u"])
    table["t"] = rng.uniform(0.5, 1.5, rows).cumsum().round(3)
    table["id"] = np.arange(rows) // 100
    path = folder / f"{rows}.{'npz' if form == 'npz' else 'csv'}"
    if form == "npz":
        np.savez(path, **table)
    elif form == "plain csv":
        table.to_csv(path, index=False)
    else:
        table["t"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(table["t"].round(3), "s")
        table.loc[rng.random(rows) < 0.1, "y"] = np.nan
        table = table.sample(frac=1, random_state=0)
        table.to_csv(path, index=False, sep=";", decimal=",", na_rep="NA")
    return path


def status_mib(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(path, rows):
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status_mib("VmRSS"), time.perf_counter()
    records = read_series(Source(str(path), ("x", "y"), time="t", inputs=("u",), id="id"))
    seconds = time.perf_counter() - start
    assert len(records.times) == rows
    return seconds, status_mib("VmHWM") - before


def main():
    print("| File | 100,000 rows | 1,000,000 rows | Time ratio | Memory ratio |")
    print("|---|---|---|---|---|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["node_train.identification.readers"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        for form in ("plain csv", "shuffled csv with dates, NA and decimal commas", "npz"):
            results = []
            for rows in SIZES:
                path = write(Path(folder), form, rows)
                runs = [pool.apply(measure, (path, rows)) for _ in range(REPEATS)]
                results.append(np.median(runs, axis=0))
            cells = [f"{seconds:.3f} s, {mib:.0f} MiB" for seconds, mib in results]
            ratios = [f"{ratio:.1f}" for ratio in results[1] / results[0]]
            print("|", " | ".join([form, *cells, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()
