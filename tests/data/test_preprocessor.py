"""The processes that prepare images beside a GPU, started here on any device."""

import asyncio
import dataclasses
from unittest import mock

import psutil
import pytest
import torch
from support import ROOT, assemble, build_problems, encoded, final_weights, image_rows_file, noise, quick_train

from tapetum.data.preprocessor import Preprocessor
from tapetum.errors import RowError
from tapetum.trainer import parts as trainer_parts
from tapetum.workers.pool import Machines


@pytest.fixture
def start_workers(monkeypatch):
    """From its call on, runs have two, and wait for them. It gives a spy on the images that the trainer processes."""

    class Awaited(Preprocessor):
        def __init__(self, builder, *_):
            super().__init__(builder, 2)
            builder.process = mock.Mock(wraps=builder.process, **vars(builder.process))
            spies.append(builder.process)

        async def __call__(self, *arguments):
            if self._started is None:
                await super().__call__(bool)
            await self._started
            return await super().__call__(*arguments)

    def start():
        monkeypatch.setattr(trainer_parts, "Preprocessor", Awaited)
        return spies

    spies = []
    return start


def assert_same(ours, expected):
    assert ours.prompt.content == expected.prompt.content and ours.thumbnails == expected.thumbnails
    for one, other in zip(ours.prompt.media, expected.prompt.media, strict=True):
        one, other = ({**dataclasses.asdict(item), "key": 0} for item in (one, other))
        torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("family", [pytest.param("idefics3", marks=pytest.mark.slow), "llava_onevision"])
def test_they_give_the_same_or_leave_it_to_the_trainer(checkpoint, start_workers, family):
    image = encoded(noise(0, (200, 90)))
    rows = [{"problem": "Hi", "images": images} for images in ([image], [image, image], [image[:100]])]
    expected = build_problems(assemble(checkpoint(family), rows[:2], **{"model.dtype": "bfloat16"}))
    spies = start_workers()
    parts = assemble(checkpoint(family), rows, **{"model.dtype": "bfloat16"})
    build = parts.problems().build
    for row in range(2):
        assert_same(parts.thread.run(build(row)), expected[row])
    assert not spies[0].called
    error = parts.thread.run(build(2))
    assert isinstance(error, RowError) and "cannot use the image" in str(error)
    for process in psutil.Process(parts.preprocess._pool._server.pid).children(recursive=True):
        process.kill()
    for _ in range(3):
        assert_same(parts.thread.run(build(0)), expected[0])


@pytest.mark.slow
def test_an_agents_run_is_the_same_with_them(checkpoint, tmp_path, start_workers):
    rows = image_rows_file(tmp_path)
    keys = {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 3, "device": "cpu"}
    keys["model.processor.max_pixels"] = 4096
    quick_train(checkpoint(), rows, tmp_path / "without", **keys)
    spies = start_workers()
    before = set(psutil.Process().children())
    quick_train(checkpoint(), rows, tmp_path / "with", **keys)
    torch.testing.assert_close(final_weights(tmp_path / "with"), final_weights(tmp_path / "without"), rtol=0, atol=0)
    assert spies[0].call_count <= 1 and set(psutil.Process().children()) <= before


def test_a_prompt_without_its_pixels_comes_from_them_too(checkpoint, start_workers):
    spies = start_workers()
    parts = assemble(checkpoint(), [{"problem": "Hi", "images": [encoded(noise(0))]}])
    (dataset := parts.problems()).with_pixels = False
    (item,) = parts.thread.run(dataset.build(0)).prompt.media
    assert not item.pixels.numel() and parts.thread.run(dataset.pixels(0))[item.key].numel()
    assert not spies[0].called


def test_they_take_over_the_rest_of_a_batch_once_they_have_started():
    class Pool:
        async def call(self, timeout, function, *arguments):
            for _ in range(10):  # a start takes several exchanges
                await asyncio.sleep(0)
            return "there"

    async def batch():
        preprocess = Preprocessor(mock.Mock(), 2, machines=Machines(lambda *_: Pool()))
        return await asyncio.gather(*(preprocess(lambda _: "here") for _ in range(32)))

    places = asyncio.run(batch())
    assert places[0] == "here" and set(places[12:]) == {"there"}
