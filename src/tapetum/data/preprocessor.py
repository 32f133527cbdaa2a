"""Where prompts are built. Beside a GPU that is in other processes, since it would hold up the kernel launches."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tapetum.config.schema import ModelConfig
from tapetum.data.prompts import PromptBuilder
from tapetum.errors import UserError
from tapetum.model.files.pretrained import Pretrained
from tapetum.workers.pool import HERE, CallFailed, Machines

Result = TypeVar("Result")
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    # A fork cannot follow a library's threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # where transformers imports pyarrow
    # glibc would give each image's buffers back, and half of the time would go to faulting them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


def _worker_builder(model: ModelConfig, *settings: Any) -> PromptBuilder:
    os.nice(5)
    return PromptBuilder(Pretrained(model), *settings)


class Preprocessor:
    """Runs functions of a `PromptBuilder`. Its `workers` give what `builder` gives, to the bit."""

    def __init__(self, builder: PromptBuilder, workers: int = 0, pin: bool = False, machines: Machines = HERE) -> None:
        self.builder = builder
        self.workers = workers
        self._pool = None
        self._started: asyncio.Future[Any] | None = None
        self._in_turn = asyncio.Lock()
        if workers:
            settings = builder.pretrained.settings, builder.config, builder.keep_images, builder.process.keep_png
            self._pool = machines.pool("data", partial(_worker_builder, *settings), workers, True, _VARIABLES, pin)

    async def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Until the workers have started, the work is done here. So is what fails there.

        That raises its error, or reads a format that only this process has registered with Pillow.
        """
        if self._pool is not None:
            self._started = self._started or asyncio.ensure_future(self._pool.call(None, bool))
            if not self._started.done():  # a whole batch done here at once would keep the loop from hearing of it
                async with self._in_turn:
                    await asyncio.sleep(0)
            if self._started.done() and not self._started.cancelled() and not self._started.exception():
                with suppress(CallFailed, UserError, TypeError):  # the last, from a row that cannot be pickled
                    return await self._pool.call(None, function, *arguments)
        return function(self.builder, *arguments)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
