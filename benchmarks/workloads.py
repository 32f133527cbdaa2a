"""The workloads, and their rows. Unless rows repeat, every image differs and nothing can be reused between steps."""

import io
import random
import string
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tapetum import demo
from tapetum.utils.network import LOOPBACK, local_only

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# For a vLLM inside a benchmark's own process.
OFFLINE_VLLM = {
    **local_only(),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), LOOPBACK),
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Workload:
    family: str
    size: str
    prompts: int = 16
    group: int = 8
    new_tokens: int = 256
    side: int = 896  # 0 draws each side from 250 to 1,200
    frames: int = 0  # a clip in place of the image
    epoch: int = 0  # steps after which the rows repeat; 0 is never
    long_tail: bool = False
    mean_length: int = 0  # of geometric lengths, which `new_tokens` cuts
    card: int = 0  # GB of a simulated smaller GPU
    turns: int = 1  # with a new image between any two
    owns_loop: bool = False  # it calls the endpoint, and is no environment
    wait: float = 0.0  # the environment's median, in seconds
    supervised: bool = False  # `prompts` rows a step, each with a reply of `new_tokens` tokens
    paired: bool = False  # those rows have a chosen and a rejected reply, for DPO
    trl: bool = False
    vllm: bool = False  # its sampling is also timed in vLLM
    command_seeds: int = 0  # on which it is also timed through `tapetum train`
    steps: int = 5  # the first is warm-up
    one_rank: bool = False  # through FSDP2, which a run takes only with several
    keys: dict = field(default_factory=dict)

    def limits(self, draw):
        """Completion lengths for one prompt."""
        rng = np.random.default_rng(draw)
        if self.mean_length:
            return rng.geometric(1 / self.mean_length, self.group).clip(1, self.new_tokens).tolist()
        lengths = rng.lognormal(5.7, 0.8, self.group)
        return lengths.round().clip(1, self.new_tokens).astype(int).tolist() if self.long_tail else None


TAIL = {"new_tokens": 4096, "mean_length": 600, "side": 0}
SMALL_CARD = {"new_tokens": 512, "mean_length": 400, "side": 0}
LORA = {"model.lora.rank": 16}
THINKING = {"new_tokens": 8192, "mean_length": 3000, "side": 0, "steps": 2}
STALE = {"rollout.max_staleness": 2}
ON_VLLM = {"rollout.engine": "vllm", "optim.lr": 1e-5}  # a rate at which one missed sync shows in the gap
FP8 = {"rollout.precision": "fp8"}
RECIPE = {"algorithm.kl": 0.01, "algorithm.updates": 4, "model.train_vision": True}
LONG_PROMPT = {"prompts": 4, "side": 704, "frames": 32, "steps": 3}
GPU = {
    "reference": Workload("qwen3_vl", "2b", trl=True, vllm=True, command_seeds=1, steps=8),
    "qwen3.5": Workload("qwen3_5", "2b"),
    "long-tail": Workload("qwen3_vl", "2b", 64, 5, 2048, 448, long_tail=True, steps=3),
    "tail": Workload("qwen3_vl", "2b", **TAIL, vllm=True, command_seeds=1),
    "tail-stale": Workload("qwen3_vl", "2b", **TAIL, command_seeds=4, steps=12, keys=STALE),
    "thinking": Workload("qwen3_vl", "2b", **THINKING),
    "thinking-fp8": Workload("qwen3_vl", "2b", **THINKING, keys=FP8),
    "qwen2.5-7b-lora": Workload("qwen2_5_vl", "7b", side=0, steps=3, keys=LORA),
    "qwen3.5-9b-lora": Workload("qwen3_5", "9b", side=0, steps=3, keys=LORA),
    "internvl": Workload("internvl", "2b", steps=3),
    "recipe": Workload("qwen3_vl", "2b", 256, 5, 2048, 0, mean_length=400, command_seeds=1, steps=2, keys=RECIPE),
    "reference-transformers": Workload(
        "qwen3_vl", "2b", trl=True, steps=3, keys={"model.implementation": "transformers"}
    ),
    "gemma3-4b-lora": Workload("gemma3", "4b", trl=True, steps=3, keys=LORA),
    "qwen4-lora": Workload("qwen4", "2b", steps=3, keys=LORA),
    "short": Workload("qwen3_vl", "2b", 64, 8, 48, 0, mean_length=16, vllm=True, command_seeds=1, steps=11, keys=LORA),
    "reference-vllm": Workload("qwen3_vl", "2b", command_seeds=1, steps=11, keys=ON_VLLM),
    "reference-top-p": Workload("qwen3_vl", "2b", command_seeds=1, keys={"rollout.top_p": 0.95, "rollout.top_k": 20}),
    "2b-lora-12gb": Workload("qwen3_vl", "2b", **SMALL_CARD, card=12, command_seeds=1, keys=LORA),
    "2b-full-24gb": Workload("qwen3_vl", "2b", **SMALL_CARD, card=24, keys={"optim.offload": True}),
    "8b-lora-24gb": Workload("qwen3_vl", "8b", **SMALL_CARD, card=24, keys=LORA),
    "8b-int4-12gb": Workload(
        "qwen3_vl", "8b", **SMALL_CARD, card=12, command_seeds=1, keys={**LORA, "model.quantize": "int4"}
    ),
    "long-prompt": Workload("qwen3_vl", "2b", **LONG_PROMPT),
    # A budget that no two completions fit into gives each its own copy of the prompt.
    "long-prompt-repeated": Workload("qwen3_vl", "2b", **LONG_PROMPT, keys={"optim.tokens_per_microbatch": 1}),
    "8b-lora": Workload("qwen3_vl", "8b", steps=3, keys=LORA),
    "8b-lora-fp8": Workload("qwen3_vl", "8b", steps=3, keys=LORA | FP8),
    "8b-full": Workload("qwen3_vl", "8b", steps=3, keys={"optim.name": "adafactor"}),
    "sharded": Workload("qwen3_vl", "2b", one_rank=True),
    "8b-lora-sharded": Workload("qwen3_vl", "8b", steps=3, one_rank=True, keys=LORA),
    "megatron": Workload("qwen3_vl", "2b", keys={"parallel.backend": "megatron"}),
    "agent": Workload("qwen3_vl", "2b", new_tokens=64, side=448, turns=4, trl=True, steps=8),
    "agent-endpoint": Workload("qwen3_vl", "2b", new_tokens=64, side=448, turns=4, owns_loop=True, steps=8),
    "agent-waiting": Workload("qwen3_vl", "2b", new_tokens=64, side=448, turns=4, wait=0.5, steps=4),
    "sft": Workload("qwen3_vl", "2b", 64, 1, 512, 448, supervised=True, trl=True),
    "dpo": Workload("qwen3_vl", "2b", 32, 1, 128, supervised=True, paired=True, trl=True),
    "30b-lora": Workload("qwen3_vl_moe", "30b", command_seeds=1, steps=3, keys=LORA),
    "moe": Workload("qwen3_vl_moe", "30b-4", steps=4),
}
CPU = {
    "demo": Workload("demo", "", 4, 16, 3, trl=True, epoch=1, steps=7),
    "demo-new-images": Workload("demo", "", 4, 16, 3, steps=7),
    "tiny": Workload("qwen3_vl", "tiny", 4, 8, 64, 448, trl=True),
    "tiny-transformers": Workload("qwen3_vl", "tiny", 4, 8, 64, 448, keys={"model.implementation": "transformers"}),
    "tiny-tail": Workload("qwen3_vl", "tiny", 4, 8, 512, 224, mean_length=60, command_seeds=1, steps=7),
    "tiny-tail-stale": Workload("qwen3_vl", "tiny", 4, 8, 512, 224, mean_length=60, steps=12, keys=STALE),
    "tiny-sft": Workload("qwen3_vl", "tiny", 16, 1, 64, 448, supervised=True, trl=True),
    "tiny-dpo": Workload("qwen3_vl", "tiny", 8, 1, 64, 448, supervised=True, paired=True, trl=True, steps=3),
    "tiny-agent": Workload("qwen3_vl", "tiny", 2, 4, 8, 448, turns=4, trl=True, steps=3),
    "tiny-agent-endpoint": Workload("qwen3_vl", "tiny", 2, 4, 8, 448, turns=4, owns_loop=True, steps=3),
}
ALL = {**GPU, **CPU}


def _png(image):
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=1)
    return {"bytes": encoded.getvalue(), "path": None}


def write_rows(workload: Workload, path: Path):
    """In geometry3k's columns: one noise image and 100 characters a row, or the demo's task."""
    rng, rows = random.Random(0), []

    def noise():
        size = (workload.side,) * 2 if workload.side else (rng.randint(250, 1200), rng.randint(250, 1200))
        return _png(Image.frombytes("RGB", (56, 56), rng.randbytes(56 * 56 * 3)).resize(size))

    for index in range(workload.prompts * (workload.epoch or workload.steps + 1)):
        if workload.family == "demo":
            corner = list(demo.CORNERS)[index % 4]
            image, answer = demo.draw_problem(rng, corner)
            rows.append({"images": [_png(image)], "problem": demo.QUESTION.format(corner), "answer": answer})
            continue
        kind = "video" if workload.frames else "image"
        media = [noise() for _ in range(workload.frames)] if workload.frames else noise()
        text = "".join(rng.choices(string.ascii_lowercase, k=100))
        rows.append({f"{kind}s": [media], "problem": f"<{kind}>{text}", "answer": str(rng.randrange(100))})
        if workload.supervised:  # the random checkpoints' tokenizer gives each letter a token; one more ends the turn
            for column in ("chosen", "rejected") if workload.paired else ("response",):
                rows[-1][column] = "".join(rng.choices(string.ascii_lowercase, k=workload.new_tokens - 1))
    pq.write_table(pa.Table.from_pylist(rows), path)
