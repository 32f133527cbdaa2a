"""An export loads in transformers 4.57.1 wherever its base does."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import assemble, build_problems, noise

pytestmark = pytest.mark.slow
QUESTION = "What?"
LOAD = f"""
import json, sys, torch, transformers as tf
from PIL import Image
assert tf.__version__ == "4.57.1"
for base, folder in zip(sys.argv[2::2], sys.argv[3::2]):
    tf.AutoProcessor.from_pretrained(base)
    processor = tf.AutoProcessor.from_pretrained(folder)
    chat = [{{"role": "user", "content": [{{"type": "image"}}, {{"type": "text", "text": "{QUESTION}"}}]}}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=[text], images=[Image.open(sys.argv[1])], return_tensors="pt", return_token_type_ids=False)
    models = (tf.AutoModelForImageTextToText.from_pretrained(one, dtype=torch.float32) for one in (base, folder))
    torch.testing.assert_close(*(model(**inputs).logits for model in models))
    print(json.dumps(inputs["input_ids"][0].tolist()))
"""


def as_published(folder, copy):
    """Our tiny tokenizers are saved by transformers 5. The hub's were saved by 4."""
    shutil.copytree(folder, copy)
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "additional_special_tokens": ["<|image_pad|>"],
    }
    (copy / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    (copy / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    (copy / "merges.txt").write_text("#version: 0.2\n")
    return copy


def test_exports_give_the_same_ids_and_logits(checkpoint, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run([*install, "transformers==4.57.1", "huggingface-hub<1", "tokenizers>=0.22,<=0.23.0"], check=True)
    bases = {
        as_published(checkpoint(family), tmp_path / family): {"max_pixels": 4096}
        for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
    }
    bases["HuggingFaceTB/SmolVLM-256M-Instruct"] = {"do_image_splitting": False}
    row = {"problem": f"<image>{QUESTION}", "images": [noise(0, (200, 150))]}
    row["images"][0].save(tmp_path / "a.png")
    folders, expected = [], []
    for number, (base, settings) in enumerate(bases.items()):
        parts = assemble(base, [row], **{"model.processor": settings})
        parts.export(parts.model(), tmp_path / f"final-{number}")
        folders += [parts.pretrained.source.folder, tmp_path / f"final-{number}"]
        expected.append(build_problems(parts)[0].prompt.ids.tolist())
    hide = "import sys; sys.modules['kernels'] = sys.modules['bitsandbytes'] = None\n"
    command = [sys.executable, "-c", hide + LOAD, tmp_path / "a.png", *folders]
    ran = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert list(map(json.loads, ran.stdout.splitlines())) == expected
