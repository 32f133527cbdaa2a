"""Time a workload's sampling in vLLM, and print one JSON line. `benchmarks.run --vllm` starts this.

vLLM keeps its defaults, and gives each token's log-probability, as a trainer needs. It has the same prompts and
lengths, but no LoRA. Images are processed before the clock starts, as they are in tapetum. The first step is warm-up.
"""

import io
import json
import os
import sys
from statistics import median
from time import perf_counter

import pyarrow.parquet as pq
from PIL import Image

from benchmarks.workloads import ALL, OFFLINE_VLLM

TEMPLATE = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>{}<|im_end|>\n<|im_start|>assistant\n"


def requests(workload, rows, step):
    for number in range(step * workload.prompts, (step + 1) * workload.prompts):
        prompt = {
            "prompt": TEMPLATE.format(rows[number]["problem"].removeprefix("<image>")),
            "multi_modal_data": {"image": Image.open(io.BytesIO(rows[number]["images"][0]["bytes"])).convert("RGB")},
            "multi_modal_uuids": {"image": str(number)},
        }
        for length in workload.limits(number) or [workload.new_tokens] * workload.group:
            yield prompt, length


def main(name, model, rows, output, settings="{}"):
    """`settings` has more arguments for vLLM, as JSON."""
    os.environ.update(OFFLINE_VLLM)
    from vllm import LLM, SamplingParams

    workload, rows, seconds = ALL[name], pq.read_table(rows).to_pylist(), []
    usual = {"max_model_len": 8192, "gpu_memory_utilization": 0.8, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    llm = LLM(model, generation_config="vllm", skip_mm_profiling=True, **usual | json.loads(settings))
    for step in range(workload.steps):
        prompts, lengths = zip(*requests(workload, rows, step), strict=True)
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)  # which fills its cache of processed images
        llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
        wanted = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False) for n in lengths]
        start = perf_counter()
        results = llm.generate(prompts, wanted, use_tqdm=False)
        seconds.append(perf_counter() - start)
        assert tuple(len(result.outputs[0].token_ids) for result in results) == lengths
    print(json.dumps({"sample_seconds": median(seconds[1:]), "prompt_tokens": len(results[0].prompt_token_ids)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
