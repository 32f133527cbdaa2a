"""Time a supervised workload in TRL's SFTTrainer or DPOTrainer, and print one JSON line. `benchmarks.run` starts this.

TRL gets bf16 weights on a GPU, a frozen vision tower, no activation checkpointing, and workers that prepare its
batches ahead. The first step is warm-up.
"""

import json
import sys
from copy import deepcopy
from itertools import pairwise
from statistics import median

import pyarrow.parquet as pq
import torch
import transformers as tf
from datasets import Dataset, Image
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.measure import peak_gib
from benchmarks.trl_baseline import CUDA, StepTimer
from benchmarks.workloads import ALL
from tapetum.config.schema import ModelConfig
from tapetum.model.files.pretrained import Pretrained

MICRO_BATCH = 16
PAIRS = 4  # in a micro-batch of DPO


def example(row):
    names = {"response": "completion", "chosen": "chosen", "rejected": "rejected"}
    return {
        "prompt": [{"role": "user", "content": row["problem"].removeprefix("<image>")}],
        **{name: [{"role": "assistant", "content": row[column]}] for column, name in names.items() if column in row},
        "image": row["images"][0],
    }


def main(name, path, rows, output):
    workload = ALL[name]
    model = tf.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.bfloat16 if CUDA else torch.float32)
    model.model.visual.requires_grad_(False)
    settings, trainer, rows_at_once = (
        (DPOConfig, DPOTrainer, PAIRS) if workload.paired else (SFTConfig, SFTTrainer, MICRO_BATCH)
    )
    reference = {"ref_model": deepcopy(model)} if workload.paired else {}
    workers = (8 if workload.paired else 4) if CUDA else 0
    config = settings(
        output, max_steps=workload.steps, max_length=None, per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=workload.prompts // rows_at_once, dataloader_num_workers=workers,
        gradient_checkpointing=False, bf16=CUDA, use_cpu=not CUDA, report_to="none", save_strategy="no",
        disable_tqdm=True,
    )  # fmt: skip
    data = Dataset.from_list(list(map(example, pq.read_table(rows).to_pylist()))).cast_column("image", Image())
    timer = StepTimer()
    trainer(
        model,
        args=config,
        **reference,
        train_dataset=data,
        processing_class=Pretrained(ModelConfig(path=path)).processor,
        callbacks=[timer],
    ).train()
    step = median(b - a for a, b in pairwise(timer.ends))
    print(json.dumps({"step_seconds": step, "update_seconds": step, "peak_gib": peak_gib()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
