"""Start-up time and memory as a dataset grows: `python -m benchmarks.large_data`.

Times opening the rows, vetting them and building a first batch of 16, each in a new process.
"""

import io
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def write_sets(folder, count):
    """Each row has its own 128-pixel noise image of 49 kB."""
    rng, images = np.random.default_rng(0), []
    for index in range(count):
        encoded = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)).save(encoded, "BMP")
        images.append(encoded.getvalue())
        (folder / f"{index}.bmp").write_bytes(images[-1])
    table = pa.table({"problem": ["<image>What?"] * count, "image": images})
    pq.write_table(table, folder / "groups-of-100.parquet", row_group_size=100)
    pq.write_table(table, folder / "one-group.parquet")
    lines = (json.dumps({"problem": "<image>What?", "image": f"{index}.bmp"}) + "\n" for index in range(count))
    (folder / "paths.jsonl").write_text("".join(lines))
    return [folder / name for name in ("paths.jsonl", "groups-of-100.parquet", "one-group.parquet")]


def measure(model, rows):
    import psutil

    from tapetum.config.load import load_config
    from tapetum.data.loader import PromptLoader
    from tapetum.data.order import Cursor
    from tapetum.trainer.parts import Parts
    from tapetum.trainer.resolve import resolve

    with ExitStack() as cleanup:
        parts = Parts(resolve(load_config(None, {"model.path": model, "data.train": rows})), cleanup)
        _ = parts.preprocess
        start, before = perf_counter(), psutil.Process().memory_info().rss
        problems = parts.dataset("data.train", False)
        problems.vet()
        problems.digest()
        parts.thread.run(PromptLoader(problems, 0, Cursor()).take(16))
    added = (psutil.Process().memory_info().rss - before) / 2**20
    print(f"{Path(rows).name:22} {len(problems):6} rows: {perf_counter() - start:.2f} s, {added:.0f} MiB added")


def main():
    from tools.make_checkpoint import make

    with tempfile.TemporaryDirectory() as scratch:
        model = make("qwen3_vl", Path(scratch, "model"))
        for count in (2_000, 20_000):
            for rows in write_sets(Path(tempfile.mkdtemp(dir=scratch)), count):
                subprocess.run([sys.executable, "-m", "benchmarks.large_data", model, rows], check=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
