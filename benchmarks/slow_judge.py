"""Asynchronous against synchronous steps under a slow reward: `python -m benchmarks.slow_judge`.

The judge is simulated: it waits as long as sampling and update take together in the `tiny` workload.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import tapetum
from benchmarks.reward import reward
from benchmarks.run import prepare_model
from benchmarks.workloads import CPU, write_rows

STALENESS, MEASURED = 2, 6


def main():
    workload = replace(CPU["tiny"], steps=MEASURED + 2 * (STALENESS + 1))
    with tempfile.TemporaryDirectory() as scratch:
        model, rows = prepare_model(workload, Path(scratch)), Path(scratch, "rows.parquet")
        write_rows(workload, rows)

        def step_seconds(wait, staleness):
            def judge(completions):
                time.sleep(wait)
                return reward(completions)

            sizes = {"prompts": workload.prompts, "group": workload.group, "max_new_tokens": workload.new_tokens}
            run = tapetum.train(
                model,
                rows,
                judge,
                output=tempfile.mkdtemp(dir=scratch),
                steps=workload.steps if staleness else MEASURED + 1,
                rollout={**sizes, "max_staleness": staleness},
                scoring={"workers": workload.prompts * (staleness + 1)},
            )
            # Without the steps in which the pipeline fills and drains.
            return fmean(line["step_seconds"] for line in run.metrics[staleness + 1 :][:MEASURED])

        wait = step_seconds(0, 0)
        together, apart = step_seconds(wait, STALENESS), step_seconds(wait, 0)
    print(f"judge {wait:.2f} s; synchronous {apart:.2f} s a step; staleness {STALENESS}: {together:.2f} s")
    print(f"{apart / together:.2f} times as fast")


if __name__ == "__main__":
    main()
