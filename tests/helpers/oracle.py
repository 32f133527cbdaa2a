"""Plain transformers, one sample at a time: what every result of ours is compared with."""

import re

import numpy as np
import torch
import transformers as tf
from support import relative_error
from transformers.video_utils import VideoMetadata

BANNED = r"<\|(image_pad|video_pad|vision_start|vision_end)\|>|<image>|<fake_token.*|<global-img>|<row_.*"
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class Oracle:
    banned = BANNED

    def __init__(self, folder, device="cpu"):
        self.visual = hasattr(tf.AutoConfig.from_pretrained(folder), "vision_config")
        loader = tf.AutoModelForImageTextToText if self.visual else tf.AutoModelForCausalLM
        self.model = (
            loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False)
            .to(device)
            .eval()
        )
        self.processor = tf.AutoProcessor.from_pretrained(folder)
        self.tokenizer = tf.AutoTokenizer.from_pretrained(folder)

    def inputs(self, row, **template_kwargs):
        pieces = [piece for piece in re.split("(<image>|<video>)", row["problem"]) if piece]
        content = [{"type": p[1:-1]} if p in ("<image>", "<video>") else {"type": "text", "text": p} for p in pieces]
        messages = [{"role": "user", "content": content if self.visual else row["problem"]}]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **template_kwargs
        )
        media = {"images": row["images"]} if row.get("images") else {}
        if clips := row.get("videos"):
            metadata = [VideoMetadata(len(c), row.get("fps", 2), frames_indices=list(range(len(c)))) for c in clips]
            media |= {"videos": [np.stack(c) for c in clips], "video_metadata": metadata, "do_sample_frames": False}
        return dict(self.processor(text=[text], **media, return_tensors="pt").to(self.model.device))

    def distributions(self, row, completion, temperature=1.0, observed=(), bare=False):
        """Log-probabilities over the vocabulary at each of the completion's places. It may hold `observed`'s images.

        If `bare`, its first token stands for the whole prompt.
        """
        inputs = self.inputs(row)
        if bare:
            inputs = {key: value[:, :1] for key, value in inputs.items()}
            inputs["input_ids"][0, 0], completion = int(completion[0]), completion[1:]
        ids = torch.as_tensor(completion, device=self.model.device)[None]
        is_image = (ids == getattr(self.model.config, "image_token_id", -1)).long()
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None
        if images := [image for seen in observed for image in seen.get("images", [])]:
            every = [*row.get("images", []), *images]
            pixels = self.inputs({"problem": "<image>" * len(every), "images": every})
            inputs |= {key: value for key, value in pixels.items() if key.startswith(("pixel", "image"))}
        for key, more in (("input_ids", ids), ("attention_mask", ids * 0 + 1), *((k, is_image) for k in TOKEN_TYPES)):
            if key in inputs:
                inputs[key] = torch.cat([inputs[key], more], 1)
        logits = self.model(**inputs, use_cache=False).logits[0, -len(completion) - 1 : -1] / temperature
        banned = torch.arange(logits.shape[1], device=logits.device) >= len(self.tokenizer)
        banned[[i for token, i in self.tokenizer.get_added_vocab().items() if re.fullmatch(self.banned, token)]] = True
        return logits.masked_fill(banned, -torch.inf).log_softmax(-1)

    def logprobs(self, row, completion, temperature=1.0, observed=(), bare=False):
        scores = self.distributions(row, completion, temperature, observed, bare)
        return scores[range(len(scores)), list(completion[-len(scores) :])]

    def backward(self, rows, groups, temperature=1.0, observed=None):
        """The default loss's gradient. Gives each completion's log-probabilities."""
        self.model.zero_grad()
        tokens, results = sum(c.length for group in groups for c in group.episodes), {}
        for group in groups:
            for completion in group.episodes:
                seen = observed[completion] if observed else ()
                logprobs = self.logprobs(rows[group.problem.row], completion.ids, temperature, seen)[completion.mask]
                (-completion.advantage * logprobs.sum() / tokens).backward()
                results[completion] = logprobs.detach().cpu()
        return results

    def dpo_loss(self, reference, rows, beta, end="<|im_end|>"):
        def gain(row, reply):
            ids = self.tokenizer(row[reply] + end, add_special_tokens=False)["input_ids"]
            return (self.logprobs(row, ids) - reference.logprobs(row, ids).detach()).sum()

        margins = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])
        return -torch.nn.functional.logsigmoid(beta * margins).mean()

    def gradient_pairs(self, model):
        """Ours and the oracle's, for each trained tensor by its published name."""
        theirs = dict(self.model.named_parameters())
        table = model.name_table()
        assert len(table) == len(theirs)
        for name, entry in table.items():
            if entry.parameter.requires_grad:
                moved = "model." + (name if name.startswith("visual.") else "language_" + name)
                yield name, entry.parameter.grad[entry.rows or slice(None)], theirs.get(name, theirs.get(moved)).grad

    def assert_gradients(self, model):
        for name, ours, theirs in self.gradient_pairs(model):
            if "vision" in name and name.endswith("k_proj.bias"):  # softmax ignores it: both are rounding
                assert max(ours.norm(), theirs.norm()) < 1e-6 * model.embedding.weight.grad.norm()
            else:
                assert relative_error(ours, theirs) < 1e-3, name
