"""`environment.Screens`, as an agent that owns its loop. It sends its whole history, as PNG, with every request."""

import base64
import io

from environment import new_screen
from openai import OpenAI

TURNS = 4


def play(base_url, api_key, messages):
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(1, TURNS + 1):
            reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
            if turn < TURNS:
                new_screen().save(file := io.BytesIO(), "PNG", compress_level=1)
                url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
                messages += [reply, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return 0.0
