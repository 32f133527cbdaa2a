"""The processes that prepare images beside a GPU, started here on any device."""

import dataclasses
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
import torch
from support import ROOT, assemble, encoded, final_weights, image_rows_file, noise, quick_train

from tapetum.data.image_workers import ImageWorkers
from tapetum.data.references import MediaRef
from tapetum.errors import RowError
from tapetum.trainer import setup


@pytest.fixture
def start_workers(monkeypatch):
    """From its call on, runs have two, and wait for them. It gives the list of the pools."""
    pools = []

    class Awaited(ImageWorkers):
        def __init__(self, local, *more):
            super().__init__(mock.Mock(wraps=local, **vars(local)), *more)
            assert self.started.wait(300)
            pools.append(self)

    def start():
        monkeypatch.setattr(setup, "image_processes", lambda device: 2)
        monkeypatch.setattr(setup, "ImageWorkers", Awaited)
        return pools

    return start


def assert_same(ours, expected):
    assert ours._replace(media=None) == expected._replace(media=None)
    for one, other in zip(ours.media, expected.media, strict=True):
        one, other = dataclasses.asdict(one), dataclasses.asdict(other)
        assert one.pop("key") == other.pop("key")
        torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("family", [pytest.param("idefics3", marks=pytest.mark.slow), "llava_onevision"])
def test_they_give_the_same_or_leave_it_to_the_trainer(checkpoint, start_workers, family):
    parts = assemble(checkpoint(family), [{"problem": "Hi"}], **{"model.dtype": "bfloat16"})
    builder = setup.open_dataset(parts.config, parts.loader.pretrained, "data.train").builder
    image = MediaRef("image", encoded(noise(0, (200, 90))))
    placeholder = builder.pretrained.processor.image_token
    start_workers()
    with ExitStack() as cleanup:
        setup.start_image_workers([builder], parts.device, cleanup)
        workers = builder.workers
        for several in (False, True):
            assert_same(workers(image, placeholder, several), builder.process(image, placeholder, several))
        assert not workers.local.called
        with pytest.raises(RowError, match="cannot use the image"):
            workers(MediaRef("image", image.cell[:100]), placeholder, False)
        processes = [first := psutil.Process(workers._process.pid), *first.children()]
        assert len(processes) == 2
        for process in processes:
            process.kill()
        for _ in range(3):
            assert_same(workers(image, placeholder, False), builder.process(image, placeholder))


@pytest.mark.slow
def test_an_agents_run_is_the_same_with_them(checkpoint, tmp_path, start_workers):
    rows = image_rows_file(tmp_path)
    keys = {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 3, "device": "cpu"}
    keys["model.processor.max_pixels"] = 4096
    quick_train(checkpoint(), rows, tmp_path / "without", **keys)
    pools = start_workers()
    quick_train(checkpoint(), rows, tmp_path / "with", **keys)
    torch.testing.assert_close(final_weights(tmp_path / "with"), final_weights(tmp_path / "without"), rtol=0, atol=0)
    (workers,) = pools
    assert workers.local.call_count <= 1 and workers._process.poll() is not None
