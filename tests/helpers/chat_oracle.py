"""Plain transformers for any family, by its processor's own way through a chat, one sample at a time."""

import re

import numpy as np
import torch
from oracle import Oracle
from support import relative_error
from transformers.video_utils import VideoMetadata

MARKERS = r".*(image|img|IMG|video|vision|audio|<row_).*"


class ChatOracle(Oracle):
    banned = MARKERS

    def inputs(self, row):
        if not self.visual:
            chat = [{"role": "user", "content": row["problem"]}]
            return dict(
                self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
                    self.model.device
                )
            )
        media = {"image": iter(row.get("images", [])), "video": map(np.stack, row.get("videos", []))}
        content = []
        for piece in filter(None, re.split("(<image>|<video>)", row["problem"])):
            kind = piece[1:-1]
            content.append(
                {"type": kind, kind: next(media[kind])} if kind in media else {"type": "text", "text": piece}
            )
        metadata = [
            VideoMetadata(len(c), 2, duration=len(c) / 2, frames_indices=[*range(len(c))])
            for c in row.get("videos", [])
        ]
        options = {"processor_kwargs": {"video_metadata": metadata, "do_sample_frames": False}} if metadata else {}
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options,
        )  # fmt: skip
        return {key: value for key, value in inputs.to(self.model.device).items() if torch.is_tensor(value)}

    def assert_gradients(self, model):
        theirs = dict(self.model.named_parameters())
        table = model.name_table()
        assert len(table) == len(theirs)
        largest = max(weight.grad.norm() for weight in theirs.values() if weight.grad is not None)
        for name, entry in table.items():
            if entry.parameter.requires_grad:
                ours, expected = (
                    entry.parameter.grad[entry.rows or slice(None)],
                    theirs[model.spec.family.module_name(name)].grad,
                )
                if expected is None or expected.norm() < 1e-6 * largest:  # unused, or ignored as a key's bias is
                    assert ours.norm() < 2e-6 * largest, name
                else:
                    assert relative_error(ours, expected) < 1e-3, name
