"""A copy of an environment as its episode ended, for the rewards that ask for TRL's `environments`."""

import copy
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from tapetum.utils.user_code import load_file


class Snapshot(NamedTuple):
    file: str | None  # that defines its class. The reward's process loads that once, so its globals need not travel
    state: bytes

    @classmethod
    def of(cls, environment: Any, code: Any) -> "Snapshot | None":
        """Leaves out the attributes that cannot travel, such as connections."""
        file = code.rpartition(":")[0] if isinstance(code, str) and ".py:" in code else None
        with suppress(Exception):
            return cls(file, cloudpickle.dumps(environment))
        with suppress(Exception):
            copied = copy.copy(environment)
            for name, value in list(vars(copied).items()):
                try:
                    cloudpickle.dumps(value)
                except Exception:
                    delattr(copied, name)
            return cls(file, cloudpickle.dumps(copied))
        return None

    def restored(self) -> Any:
        if self.file is not None:
            load_file(Path(self.file))
        return pickle.loads(self.state)
