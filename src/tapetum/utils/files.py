"""Reading small files that may be damaged."""

import json
import zlib
from pathlib import Path
from typing import Any

from tapetum.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"cannot read {path}: it holds no JSON object")
    return value


def checksum(path: Path) -> str:
    """CRC-32, which finds damage at the speed of a disk."""
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"
