"""Run the workloads of docs/performance.md, each in a new process, and print a table.

    python -m benchmarks.run [WORKLOAD ...] [--no-trl] [--vllm] [--folder DIR]

With no names: the GPU workloads where there is a GPU, and the CPU ones elsewhere. `reference-vllm`, `30b-lora` and
`qwen4-lora` run only by name.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table, box

from benchmarks.workloads import ALL, CPU, GPU, SMOLVLM, write_rows

COLUMNS = {
    "step s": "step_seconds", "data": "data_seconds", "sampling": "sample_seconds",
    "vision+prefill": "prefill_seconds", "decode": "decode_seconds",
    "reward": "reward_seconds", "update": "update_seconds", "sync": "sync_seconds", "ms/token": "token_ms",
    "floor s": "floor_seconds", "peak GiB": "peak_gib", "estimate": "estimate_gib",
    "logprob_gap": "logprob_gap", "start-up s": "startup_seconds", "recompiled": "recompiled",
}  # fmt: skip


def python(module, *arguments, **environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | environment).stdout


def prepare_model(workload, folder):
    model = folder / f"{workload.family}-{workload.size}"
    if workload.family != "demo" and not model.exists():
        python("tools.make_checkpoint", workload.family, model.with_suffix(".partial"), "--size", workload.size)
        model.with_suffix(".partial").rename(model)
    return SMOLVLM if workload.family == "demo" else str(model)


def prepare_rows(name, folder):
    if not (rows := folder / f"{name}.parquet").exists():
        write_rows(ALL[name], rows)
    return str(rows)


def prepare(names, folder):
    """The model and the rows of each workload, made side by side."""
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(16) as pool:
        shapes = {(ALL[name].family, ALL[name].size): ALL[name] for name in names}
        models = {shape: pool.submit(prepare_model, workload, folder) for shape, workload in shapes.items()}
        rows = {name: pool.submit(prepare_rows, name, folder) for name in names}
    return {name: (models[ALL[name].family, ALL[name].size].result(), rows[name].result()) for name in names}


def measure(module, name, inputs, scratch, kernels, *more):
    try:
        output = python(module, name, *inputs, tempfile.mkdtemp(dir=scratch), *more, TRITON_CACHE_DIR=str(kernels))
    except subprocess.CalledProcessError:
        return None
    print(name, module, output.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(output.splitlines()[-1])


def show(results):
    table, notes = Table("workload", *COLUMNS, box=box.MARKDOWN), []
    for name, result in results.items():
        cells = [f"{result[key]:.3g}" if key in result else "" for key in COLUMNS.values()] if result else ["failed"]
        table.add_row(name, *cells)
        if result and (theirs := results.get(f"{name}, TRL")):
            step, update = (theirs[key] / result[key] for key in ("step_seconds", "update_seconds"))
            notes.append(f"{name}: {step:.1f}x TRL for the step, {update:.1f}x for the update alone")
        if result and "longest_wait_seconds" in result:
            ratio = result["sample_seconds"] / result["longest_wait_seconds"]
            notes.append(f"{name}: sampling takes {ratio:.2f}x the waits alone of its slowest episode")
        if result and "card_gb" in result:
            notes.append(f"{name}: a card of {result['card_gb']} GB, simulated by a cap on this one's memory")
        if result and "step_mfu" in result:
            notes.append(f"{name}: MFU {result['step_mfu']:.1%} over the whole step")
        if result and "layer_mfu" in result:
            notes.append(f"{name}: update MFU {result['layer_mfu']:.1%} with the head left out")
    if (once := results.get("long-prompt")) and (repeated := results.get("long-prompt-repeated")):
        notes.append(
            f"long-prompt: update {repeated['update_seconds'] / once['update_seconds']:.1f}x faster than repeated"
        )
    if measured := [result for result in results.values() if result and "tflops" in result]:
        notes.append(f"ceilings: {measured[0]['tflops']:.3g} TFLOP/s, {measured[0]['tb_per_second']:.3g} TB/s")
    Console(width=200).print(table, *notes, sep="\n", markup=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(ALL))
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument("--vllm", action="store_true", help="also time vLLM, which must be in this environment")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"), help="keeps models, rows and kernels")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ALL):
        parser.error(f"unknown workload {unknown.pop()}")
    import torch

    names, results = arguments.names or list(GPU if torch.cuda.is_available() else CPU), {}
    if not arguments.names:  # they need vLLM, 58 GiB of disk, and a later transformers than 5.17
        names = [name for name in names if name not in ("reference-vllm", "30b-lora", "qwen4-lora")]
    folder = arguments.folder.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        for name, inputs in prepare(names, folder).items():
            kernels = Path(scratch, "kernels") if name == "reference" else folder / "kernels"
            if name == "reference":  # once with no compiled kernels, for the cold start
                results[f"{name}, cold"] = measure("benchmarks.measure", name, inputs, scratch, kernels)
            if "rollout.engine" not in ALL[name].keys:  # it sets lengths inside the native engine
                results[name] = measure("benchmarks.measure", name, inputs, scratch, kernels)
            for seed in range(ALL[name].command_seeds):
                label = f"{name}, command, seed {seed}"
                results[label] = measure("benchmarks.command", name, inputs, scratch, kernels, seed)
            if ALL[name].trl and not arguments.no_trl:
                baseline = "benchmarks.trl_sft" if ALL[name].supervised else "benchmarks.trl_baseline"
                results[f"{name}, TRL"] = measure(baseline, name, inputs, scratch, kernels)
            if ALL[name].vllm and arguments.vllm:
                results[f"{name}, vLLM"] = measure("benchmarks.vllm_baseline", name, inputs, scratch, kernels)
                if ALL[name].trl and not arguments.no_trl:
                    both = measure("benchmarks.trl_baseline", name, inputs, scratch, kernels, "vllm")
                    results[f"{name}, TRL with vLLM"] = both
    show(results)
    return None in results.values()


if __name__ == "__main__":
    sys.exit(main())
