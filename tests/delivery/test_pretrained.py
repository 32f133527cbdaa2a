"""The defaults on pretrained SmolVLM. With a GPU these run in bf16 on its kernels."""

import json
import random

import pytest
import torch
import transformers as tf
from peft import PeftModel
from support import write_lines

import tapetum
from tapetum import demo
from tapetum.cli import main
from tapetum.run.folder import read_lines

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"model.processor.do_image_splitting": False}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rows(count, seed):
    rng = random.Random(seed)
    drawn = [(corner, *demo.draw_problem(rng, corner)) for corner in rng.choices(list(demo.CORNERS), k=count)]
    return [
        {
            "problem": demo.QUESTION.format(corner),
            "images": [image],
            "answer": colour,
            "response": f"<answer>{colour}</answer>",
        }
        for corner, image, colour in drawn
    ]


@torch.no_grad()
def reply_logprob(model, processor, held_out):
    total = 0.0
    for row in held_out:
        content = [{"type": "image"}, {"type": "text", "text": row["problem"].removeprefix("<image>")}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=[f"{prompt} {row['response']}"], images=row["images"], return_tensors="pt").to(DEVICE)
        reply = len(processor.tokenizer(f" {row['response']}")["input_ids"])
        logprobs = model(**inputs).logits[0, -reply - 1 : -1].log_softmax(-1)
        total += logprobs.gather(1, inputs["input_ids"][0, -reply:, None]).sum().item()
    return total


def test_final_keeps_a_small_adapters_change_in_bf16(tmp_path):
    """transformers computes in float32 here, so that only the stored weights differ."""

    def load(folder):
        return tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).to(DEVICE)

    keys = {"model.lora.rank": 16, "model.dtype": "bfloat16", "optim.lr": 1e-6, "sft.rows": 8, "steps": 100}
    run = tapetum.sft(SMOLVLM, rows(64, 0), output=tmp_path, **ONE_TILE, **keys).path
    processor = tf.AutoProcessor.from_pretrained(run / "final")
    models = load(SMOLVLM), PeftModel.from_pretrained(load(SMOLVLM), run / "adapter"), load(run / "final")
    base, adapted, final = (reply_logprob(model, processor, rows(32, 1)) for model in models)
    print(f"the adapter moves the log-probability by {adapted - base:.2f}, and final/ by {final - base:.2f}")
    assert adapted > base and 0.9 < (final - base) / (adapted - base) < 1.1


@pytest.mark.parametrize("rank", [0, 16])
def test_sft_halves_the_held_out_loss_at_its_default_rate(tmp_path, rank):
    data = {"train": rows(128, 0), "eval": rows(32, 1)}
    before, after = tapetum.sft(SMOLVLM, data, output=tmp_path, **ONE_TILE, **{"model.lora.rank": rank}).evaluations
    print(f"LoRA rank {rank}: {before['loss']:.3f} before, {after['loss']:.3f} after step {after['step']}")
    assert after["step"] == 100 and after["loss"] < before["loss"] / 2


def test_the_demos_final_model_scores_as_the_run_did(tmp_path, capsys):
    held_out = rows(256, 1)
    for number, row in enumerate(held_out):
        row["images"][0].save(tmp_path / f"{number}.png")
        row["images"] = [f"{number}.png"]
    file, run = write_lines(tmp_path / "held-out.jsonl", held_out), tmp_path / "run"
    assert main(["demo", f"output={run}", f"data.eval={file}"]) == 0
    capsys.readouterr()
    keys = [f"model.path={run}/final", f"data.eval={file}", f"reward={run}/task/reward.py:first_color"]
    assert main(["eval", *keys, "rollout.max_new_tokens=3"]) == 0
    shipped = json.loads(capsys.readouterr().out)
    before, after = read_lines(run / "eval.jsonl")
    print(f"{before['reward']:.3f} before, {after['reward']:.3f} after, {shipped['reward']:.3f} from final/")
    assert shipped["rows"] == 256 and abs(shipped["reward"] - after["reward"]) <= 0.04
    assert after["reward"] > before["reward"] + 0.2


def test_the_agent_demo_as_a_function_gains_40_points(tmp_path):
    assert (
        main(["demo", "agent", f"output={tmp_path}", "environment=null", f"agent={tmp_path}/task/agent.py:play"]) == 0
    )
    before, after = read_lines(tmp_path / "eval.jsonl")
    print(f"{before['reward']:.3f} before, {after['reward']:.3f} after, with {after['failed']} failed")
    assert after["reward"] >= before["reward"] + 0.4
