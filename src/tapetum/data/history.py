"""An episode's tokens so far, for one that is being played and for one that a row holds."""

from collections.abc import Sequence

from tapetum.data.prompts import PromptBuilder, Rendered
from tapetum.types import Routes, Segment, Window


class History:
    """Ids are only ever appended. Where `rollout.keep_images` drops an image, a new window starts."""

    def __init__(self, builder: PromptBuilder, context: Sequence[Rendered | Segment], prompt: Segment) -> None:
        """`prompt` is the `context`, tokenized."""
        self.builder = builder
        self.segments: list[Segment] = []
        self.windows: list[Window] = []  # those that have a sampled turn
        self.prompt = prompt  # of the present window
        self._start = 0  # of the present window, among the segments
        self.context = list(context)

    def __len__(self) -> int:
        """The tokens in the model's context."""
        return len(self.prompt) + sum(map(len, self.segments[self._start :]))

    def add_turn(self, turn: Segment, routes: Routes | None = None) -> None:
        self.segments.append(turn)
        self.context.append(turn)
        if turn.is_sampled:
            earlier = [window for window in self.windows if window.prompt is not self.prompt]
            self.windows = [*earlier, Window(self.prompt, tuple(self.segments[self._start :]), routes)]

    def rewritten(self, observation: Rendered) -> Segment | None:
        """The whole context with this observation, if that pushes an image out."""
        context = [*self.context, observation]
        same = self.builder.images_to_drop(context) == self.builder.images_to_drop(self.context)
        return None if same else self.builder.joined(context)

    def add_observation(self, rendered: Rendered, observation: Segment, rewritten: Segment | None) -> None:
        self.segments.append(observation)
        self.context.append(rendered)
        if rewritten is not None:
            self.prompt = rewritten
            self._start = len(self.segments)
