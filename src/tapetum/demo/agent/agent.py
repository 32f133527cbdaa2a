"""The same task for an agent that owns its loop. Train it with `environment=null agent=agent.py:play`."""

import base64
import io
import re
from typing import Any

from openai import OpenAI
from PIL import Image

CENTRES = {"top left": (256, 256), "top right": (768, 256), "bottom left": (256, 768), "bottom right": (768, 768)}


def play(
    base_url: str, api_key: str, messages: list[Any], image: str, corner: str, answer: str, corner_reward: float = 0.0
) -> float:
    client = OpenAI(base_url=base_url, api_key=api_key)
    reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
    if re.findall(r"top|bottom|left|right", (reply.content or "").lower()) != corner.split():
        return 0.0
    x, y = CENTRES[corner]
    with Image.open(image) as whole:
        crop = whole.crop((x - 16, y - 16, x + 16, y + 16)).resize((256, 256), Image.Resampling.BICUBIC)
    crop.save(file := io.BytesIO(), "PNG")
    shown = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    question = {"type": "text", "text": "What number is shown? Give a very brief answer."}
    messages += [reply, {"role": "user", "content": [shown, question]}]
    reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
    return corner_reward + (re.findall(r"\d", reply.content or "")[:1] == [answer])
