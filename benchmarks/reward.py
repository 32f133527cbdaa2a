import zlib


def reward(completions, **_):
    """Varies inside each group, so that every group is trained on."""
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [zlib.crc32(text.encode()) % 100 / 100 for text in texts]
