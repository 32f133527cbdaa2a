"""Tiny models that wear published chat templates, from the trl package, with the tokens that those use."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import transformers as tf
from filelock import FileLock
from support import assemble, build_problems

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
SPECIAL = {
    "gemma4": [
        *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>'),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    "glm4v": ["<|observation|>", "<|begin_of_box|>", "<|end_of_box|>"],
    "mistral3": [
        "[THINK]",
        "[/THINK]",
        "[TOOL_CALLS]",
        "[ARGS]",
        "[TOOL_RESULTS]",
        "[/TOOL_RESULTS]",
        "[SYSTEM_PROMPT]",
    ],
    "llama": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
}
# No package has these, so each is written here with the one habit of the published template that matters.
STAND_INS = {
    "text outside user turns": (  # GLM-4.1V
        "[gMASK]<sop>{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|' + m.role + '|>' }}\n"
        "{% if m.role != 'user' or m.content is string %}"
        "{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<|begin_of_image|><|image|><|end_of_image|>' }}{% endfor %}{% endif %}"
        "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
    ),
    "a space after the role": (  # LLaVA-OneVision
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ '<image>' * m.content | selectattr('type', 'eq', 'image') "
        "| list | length }}{% for p in m.content if p.type == 'text' %}{{ '\\n' + p.text }}{% endfor %}<|im_end|>"
        "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    ),
}


def wearing(model, template):
    """A copy of a tiny model, made once. `template` None keeps its own."""
    folder = model.with_name(f"{model.name}-{template}")
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = shutil.copytree(model, f"{folder}.partial", dirs_exist_ok=True)
            if special := SPECIAL.get(json.loads((model / "config.json").read_text())["model_type"]):
                tokenizer = tf.AutoTokenizer.from_pretrained(model)
                tokenizer.add_tokens(special, special_tokens=True)
                tokenizer.backend_tokenizer.save(f"{partial}/tokenizer.json")
            if template is not None:
                source = STAND_INS.get(template) or (PUBLISHED / f"{template}.jinja").read_text()
                Path(partial, "chat_template.jinja").write_text(source)
            Path(partial).rename(folder)
    return folder


def as_trained(model, rows, **keys):
    """Each supervised row as text, with what is trained on between [[ and ]]."""
    parts = assemble(model, [rows] if isinstance(rows, dict) else rows, method="sft", **keys)
    shown = []
    for problem in build_problems(parts, "data.train/replies"):
        texts = [(parts.pretrained.detokenize(one.ids.tolist()), one.is_sampled) for one in problem.replies[0].segments]
        shown.append(problem.text + "".join(f"[[{text}]]" if trained else text for text, trained in texts))
    return shown[0] if isinstance(rows, dict) else shown
