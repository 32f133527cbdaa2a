"""`tapetum serve`: a model, or a run's checkpoint, behind the OpenAI-compatible endpoint."""

import logging
import os
import signal
import time
from contextlib import ExitStack, suppress
from typing import Any

from tapetum.commands.trained import load_trained
from tapetum.config.load import completed
from tapetum.config.schema import Config
from tapetum.endpoint.served import ServedModel
from tapetum.endpoint.server import Endpoint
from tapetum.errors import UserError
from tapetum.memory.cache import longest_sequence
from tapetum.memory.plan import plan_sampling
from tapetum.run.checkpoints import Checkpoint
from tapetum.trainer.devices import explained_memory_errors
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve
from tapetum.utils.device import Room
from tapetum.utils.network import is_loopback

log = logging.getLogger("tapetum")


def serve(config: Config, checkpoint: Checkpoint | None) -> None:
    """Until a signal stops it, or the engine fails."""
    host, port = config.serve.host, config.serve.port
    key = os.environ.get("TAPETUM_API_KEY") or None
    if key is None and not is_loopback(host):
        raise UserError(f"serve.host={host} can be reached from other machines, so set a key in TAPETUM_API_KEY")
    native: dict[str, Any] = {"rollout.engine": "native", "rollout.url": None, "rollout.vllm": {}}
    with ExitStack() as cleanup, explained_memory_errors():
        parts = Parts(resolve(completed(config, native)), cleanup)
        try:
            endpoint = Endpoint(parts.pretrained.name, host, port)
        except OSError as error:
            raise UserError(f"serve.host and serve.port: cannot listen on {host}:{port}. {error}") from None
        thread = parts.thread
        cleanup.callback(lambda: thread.run(endpoint.close()))
        model = load_trained(parts, checkpoint, keeps_features=False)
        memory = plan_sampling(parts.config, model, Room.of(model.device))
        room = min(model.spec.context, longest_sequence(model.spec, model.dtype, memory.cache))
        served = ServedModel(
            parts.config, parts.sampler(parts.local_engine(model, memory=memory)), parts.preprocess, room
        )
        cleanup.enter_context(endpoint.answering(key, served.respond))
        thread.run(endpoint.start())
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        if config.data.template:
            log.info("Requests are not put through data.template, so they have to be worded as it words a row.")
        log.info("Serving at %s", endpoint.url)
        with suppress(KeyboardInterrupt):
            while served.failure is None:
                time.sleep(0.2)
            raise served.failure
