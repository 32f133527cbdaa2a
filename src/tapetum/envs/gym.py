"""Play any Gymnasium environment that renders images."""

import os
import re
from typing import Any

import numpy as np

from tapetum.rewards.graders.answers import final_answer

_KNOWN_ACTIONS = {
    "FrozenLake": ["left", "down", "right", "up"],
    "CliffWalking": ["up", "right", "down", "left"],
    "Taxi": ["south", "north", "east", "west", "pickup", "dropoff"],
    "CartPole": ["left", "right"],
}


class Gymnasium:
    """`actions` names a discrete space's actions in order. The other options go to `gymnasium.make`."""

    def __init__(self, id: str, actions: list[str] | None = None, **options: Any) -> None:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        try:
            import gymnasium
        except ImportError as error:
            raise ImportError("it needs Gymnasium: install the extra named gymnasium") from error
        self.env = gymnasium.make(id, render_mode="rgb_array", **options)
        self.space = self.env.action_space
        self.names: list[str] = []
        if isinstance(self.space, gymnasium.spaces.Discrete):
            self.names = [str(name) for name in actions or self._action_names(id)]
            if len(self.names) != self.space.n:
                raise ValueError(f"{id} has {self.space.n} actions, and {len(self.names)} are named")
            self.question = f"Answer with one action: {', '.join(self.names)}."
        elif self.space.shape:
            self.question = f"Answer with {np.prod(self.space.shape)} number(s), an action in {self.space}."
        else:
            raise ValueError(f"{id} has actions of the kind {self.space}, which cannot be written as a word or numbers")

    def _action_names(self, id: str) -> list[Any]:
        inner = self.env.unwrapped
        if hasattr(inner, "get_action_meanings"):  # Atari
            return inner.get_action_meanings()
        if hasattr(getattr(inner, "actions", None), "__members__"):  # MiniGrid
            return list(inner.actions.__members__)
        known = (names for kind, names in _KNOWN_ACTIONS.items() if id.startswith(kind))
        return next(known, list(range(self.space.start, self.space.start + self.space.n)))

    def reset(self, seed: int) -> list[Any]:
        state, _ = self.env.reset(seed=int(seed))
        mission = f"{state['mission']}. " if isinstance(state, dict) and "mission" in state else ""
        return [self.env.render(), mission + self.question]

    def step(self, text: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = self._action(final_answer(text))
        if action is None:
            return f"That is no action. {self.question}", 0.0, False, False, {}
        _, reward, terminated, truncated, info = self.env.step(action)
        return self.env.render(), reward, terminated, truncated, info

    def _action(self, text: str) -> Any:
        """The last one that the text names."""
        if self.names:
            lowered = [name.lower() for name in self.names]
            choices = "|".join(map(re.escape, sorted(lowered, key=len, reverse=True)))
            named = re.findall(rf"(?<!\w)({choices})(?!\w)", text.lower())
            return int(self.space.start) + lowered.index(named[-1]) if named else None
        count = int(np.prod(self.space.shape))
        numbers = re.findall(r"-?\d{1,9}(?:\.\d+)?", text)[-count:]
        if len(numbers) < count:
            return None
        action = np.array(numbers, float).astype(self.space.dtype).reshape(self.space.shape)
        return action if self.space.contains(action) else None

    def close(self) -> None:
        self.env.close()
