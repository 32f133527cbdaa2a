"""Processes that run the model's processor on images. Threads would starve the one that launches a GPU's kernels.

`python -m tapetum.data.image_workers FD...`
"""

import ctypes
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from tapetum.config.data import DataConfig
from tapetum.config.schema import ModelConfig
from tapetum.data.processing import MediaProcessor, Processed
from tapetum.data.references import MediaRef
from tapetum.model.pretrained import Pretrained
from tapetum.types import PickledImage
from tapetum.utils.channel import Channel

_MODEL_KEYS = {"implementation", "trust_remote_code", "processor"}
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    # A fork cannot follow a library's threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # where transformers imports pyarrow
    # glibc would give each image's buffers back, and half of the time would go to faulting them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


def _raw(tensor: Tensor) -> Any:
    """A contiguous tensor's bytes. Each of torch's own views would give up the interpreter twice."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


class _Writer(pickle.Pickler):
    """Tensors are left out, to follow as plain bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value.contiguous())
        return tuple(value.shape), value.dtype


class _Reader(pickle.Unpickler):
    def __init__(self, channel: Channel, pin: bool) -> None:
        super().__init__(io.BytesIO(channel.receive()))
        self._channel = channel
        self._pin = pin

    def persistent_load(self, layout: Any) -> Tensor:
        tensor = torch.empty(layout[0], dtype=layout[1], pin_memory=self._pin)
        self._channel.fill(_raw(tensor))
        return tensor


class ImageWorkers:
    """They give what `local` gives, to the bit. Until they have started, it does their work."""

    def __init__(self, local: MediaProcessor, folder: Path, model: ModelConfig, count: int) -> None:
        self.local = local
        self.count = count
        self.started = threading.Event()
        ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        self._process = subprocess.Popen(
            [sys.executable, "-Pm", __name__, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=descriptors,
            start_new_session=True,
            env={**os.environ, **_ENVIRONMENT},
        )
        for end in theirs:
            end.close()
        channels = list(map(Channel, ours))
        self._idle: SimpleQueue[Channel] = SimpleQueue()
        for channel in channels:
            self._idle.put(channel)
        # Only what an image depends on: the rest may hold a whole dataset.
        model = ModelConfig(path=str(folder), **model.model_dump(include=_MODEL_KEYS))
        data = DataConfig(max_image_pixels=local.config.max_image_pixels)
        setup = pickle.dumps((model, data, local.dtype, local.keep_png))
        threading.Thread(target=self._start, args=[channels[0], setup], daemon=True).start()

    def _start(self, first: Channel, setup: bytes) -> None:
        with suppress(EOFError, OSError):
            first.send(setup)
            first.receive()
            self.started.set()

    def __call__(self, item: MediaRef, placeholder: str, several: bool) -> Processed:
        """What fails there is done again here, which raises its error, or knows a format that the user registered."""
        processed = None
        if self.started.is_set() and item.kind == "image" and isinstance(item.cell, bytes | str | Path | PickledImage):
            channel = self._idle.get()
            try:
                channel.send(pickle.dumps((item, placeholder, several)))
                processed = _Reader(channel, self.local.pin).load()
            except BaseException as error:
                channel.socket.close()  # it may be in the middle of a message
                if not isinstance(error, EOFError | OSError):
                    raise
            finally:
                self._idle.put(channel)
        return processed or self.local(item, placeholder, several)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _answer(channel: Channel, process: MediaProcessor) -> None:
    while True:
        arguments = pickle.loads(channel.receive())
        processed = None
        with suppress(Exception):
            processed = process(*arguments)
        writer = _Writer(file := io.BytesIO())
        writer.dump(processed)
        channel.send(file.getvalue())
        for tensor in writer.tensors:
            channel.socket.sendall(_raw(tensor))


def _serve(channels: list[Channel]) -> None:
    """Loads the processor once, and forks a copy for each channel but the first."""
    model, data, dtype, keep_png = pickle.loads(channels[0].receive())
    process = MediaProcessor(Pretrained(model), data, dtype, False, keep_png)
    os.nice(5)
    while len(channels) > 1:
        own = channels.pop()
        if not os.fork():
            channels.clear()
            _answer(own, process)
        own.socket.close()
    channels[0].send(b"")
    _answer(channels[0], process)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the trainer has gone
        _serve([Channel(socket.socket(fileno=int(word))) for word in sys.argv[1:]])
