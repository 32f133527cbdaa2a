"""Train one task in TRL's GRPOTrainer, and write its curve. `benchmarks.learning.run` starts this.

TRL gets its fastest settings: bf16 weights, no KL model, no activation checkpointing, the whole step in one generate
call and one micro-batch, and images decoded beforehand. Its clock stops during evaluations, as ours does.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from trl import GRPOConfig, GRPOTrainer

from benchmarks.learning import rewards, settings
from benchmarks.learning.tasks import TASKS
from benchmarks.trl_baseline import CUDA, now, sampler_settings

VLLM_GIB = 10  # the weights and a step's keys and values take under 2


def read(folder, split):
    rows = [json.loads(line) for line in (folder / f"{split}.jsonl").read_text().splitlines()]
    return rows, [Image.open(folder / row["images"][0]).convert("RGB") for row in rows]


class Curve(tf.TrainerCallback):
    def __init__(self, name, folder, processor, output):
        self.rows, images = read(folder, "eval")
        parts = [[{"type": "image"}, {"type": "text", "text": row["problem"]}] for row in self.rows]
        text = processor.apply_chat_template(
            [[{"role": "user", "content": one}] for one in parts], add_generation_prompt=True
        )
        self.batch = processor(text=text, images=[[image] for image in images], padding=True, return_tensors="pt")
        self.name, self.processor, self.output = name, processor, output

    def on_train_begin(self, args, state, control, model, **_):
        self.evaluate(model, 0)

    def on_step_end(self, args, state, control, model, **_):
        self.log("metrics", step_seconds=now() - self.since, groups=settings.PROMPTS)
        self.since = now()
        if state.global_step % TASKS[self.name].evaluate_every == 0 or state.global_step == args.max_steps:
            self.evaluate(model, state.global_step)

    def evaluate(self, model, step):
        batch = self.batch.to(model.device)
        ids = model.eval().generate(**batch, max_new_tokens=TASKS[self.name].new_tokens, do_sample=False)
        model.train()
        texts = self.processor.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        scores = list(map(getattr(rewards, self.name), texts, (row["answer"] for row in self.rows)))
        self.log("eval", step=step, reward=sum(scores) / len(scores))
        self.since = now()

    def log(self, name, **line):
        with (self.output / f"{name}.jsonl").open("a") as file:
            print(json.dumps(line), file=file)


def with_processor(folder):
    """vLLM takes the image settings from the model's own files."""
    tf.AutoModelForImageTextToText.from_pretrained(settings.MODEL, dtype=torch.bfloat16).save_pretrained(folder)
    tf.AutoProcessor.from_pretrained(settings.MODEL, **settings.PROCESSOR).save_pretrained(folder)
    return folder


def main(name, folder, output, seed, steps, engine="transformers", micro_batches=1):
    folder, output = Path(folder), Path(output)
    output.mkdir(parents=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for every decode length
    path = with_processor(output / "model") if engine == "vllm" else settings.MODEL
    # Before torchvision 0.27 the default is Pillow, which is slower. The images need no resizing, so the two agree.
    processor = tf.AutoProcessor.from_pretrained(path, backend="torchvision", **settings.PROCESSOR)
    processor.tokenizer.padding_side = "left"
    model = tf.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.bfloat16 if CUDA else torch.float32)
    rows, images = read(folder, "train")
    prompts = [[{"role": "user", "content": row["problem"]}] for row in rows]
    data = Dataset.from_dict({"prompt": prompts, "image": range(len(rows)), "answer": [row["answer"] for row in rows]})
    data.set_transform(lambda batch: {**batch, "image": [images[index] for index in batch["image"]]})

    def reward(completions, answer, **_):
        return list(map(getattr(rewards, name), (completion[0]["content"] for completion in completions), answer))

    sampler = sampler_settings(engine, [model.config.image_token_id], VLLM_GIB, 512)
    config = GRPOConfig(
        output, max_steps=int(steps), seed=int(seed), num_generations=settings.GROUP,
        per_device_train_batch_size=settings.PROMPTS * settings.GROUP // int(micro_batches),
        gradient_accumulation_steps=int(micro_batches), max_completion_length=TASKS[name].new_tokens,
        learning_rate=settings.LEARNING_RATE, lr_scheduler_type="constant", gradient_checkpointing=False, bf16=CUDA,
        use_cpu=not CUDA, beta=0.0, report_to="none", save_strategy="no", disable_tqdm=True, **sampler,
    )  # fmt: skip
    lora = LoraConfig(r=settings.RANK, lora_alpha=2 * settings.RANK, target_modules=r".*text_model.*_proj")
    curve = Curve(name, folder, processor, output)
    GRPOTrainer(model, reward, config, data, processing_class=processor, callbacks=[curve], peft_config=lora).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
