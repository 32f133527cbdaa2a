"""Which of a dataset's splits a key takes."""

from tapetum.errors import UserError

_SPLITS = {"data.train": ["train"], "data.eval": ["validation", "val", "valid", "dev", "eval", "test"]}
SPLIT_NAMES = {name for names in _SPLITS.values() for name in names}


def choose_split(present: list[str], asked: str, name: str, key: str) -> str:
    for split in [asked] if asked else _SPLITS.get(key, []):
        if split in present:
            return split
    raise UserError(f"{key}: {name} has the splits {', '.join(present)}. Choose one with {name}@SPLIT.")
