"""An episode's tokens so far, for one that is being played and for one that a row holds."""

from tapetum.data.prompts import PromptBuilder, Rendered
from tapetum.types import Routes, Segment, Window


class History:
    """Ids are only ever appended. Where `rollout.keep_images` drops an image, a new window starts."""

    def __init__(self, builder: PromptBuilder, rendered: Rendered, prompt: Segment) -> None:
        self.builder = builder
        self.segments: list[Segment] = []
        self.windows: list[Window] = []  # those that have a sampled turn
        self.prompt = prompt  # of the present window
        self._start = 0  # of the present window, among the segments
        self._context: list[Rendered | Segment] = [rendered]

    def __len__(self) -> int:
        """The tokens in the model's context."""
        return len(self.prompt) + sum(map(len, self.segments[self._start :]))

    def add_turn(self, turn: Segment, routes: Routes | None = None) -> None:
        self.segments.append(turn)
        self._context.append(turn)
        if turn.is_sampled:
            earlier = [window for window in self.windows if window.prompt is not self.prompt]
            self.windows = [*earlier, Window(self.prompt, tuple(self.segments[self._start :]), routes)]

    def rewritten(self, observation: Rendered) -> Segment | None:
        """The whole context with this observation, if that pushes an image out. Sampled ids stay as they are."""
        context = [*self._context, observation]
        dropped = self.builder.images_to_drop(context)
        if dropped == self.builder.images_to_drop(self._context):
            return None
        segments = []
        for part in context:
            if isinstance(part, Rendered):
                segments.append(self.builder.tokenize(part, min(dropped, len(part.processed))))
                dropped = max(0, dropped - len(part.processed))
            else:
                segments.append(part)
        return Segment.join(segments)

    def add_observation(self, rendered: Rendered, observation: Segment, rewritten: Segment | None) -> None:
        self.segments.append(observation)
        self._context.append(rendered)
        if rewritten is not None:
            self.prompt = rewritten
            self._start = len(self.segments)
