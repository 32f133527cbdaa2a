"""`tapetum check`: vet the config, every row and the reward, without loading weights."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from tapetum.algorithm.objectives import ratio_note
from tapetum.config.load import lookup
from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.errors import PromptTooLong, UserError, brief
from tapetum.model.load import ModelLoader
from tapetum.parallel.layout import choose_layout
from tapetum.rewards.conventions import Answer
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.vllm.pool import ServerPool, require_supported
from tapetum.run.monitors import import_trackers
from tapetum.trainer.memory import describe_memory
from tapetum.trainer.preflight import require_devices
from tapetum.trainer.setup import open_dataset, open_model, resolve
from tapetum.types import Problem
from tapetum.utils.device import pick_device
from tapetum.utils.threads import in_order


def check(given: Config, show: Callable[[str], None]) -> None:
    import_trackers(given)
    with closing(Scorer(given)) as scorer:
        config = resolve(given)
        device = pick_device(config.device)
        loader = open_model(config)
        pretrained = loader.pretrained
        scorer.wait_until_loaded()
        show(f"model: {pretrained.name} ({pretrained.spec.config.model_type}), {config.model.dtype} on {device}")
        layout = choose_layout(config, pretrained.spec, None)
        if config.rollout.engine == "vllm":
            require_supported(config, pretrained)
        keys = [key for key in ("data.train", "data.eval") if lookup(config, key) is not None] or ["data.train"]
        lengths: list[int] = []
        bad = []
        for key in keys:
            bad += _check_rows(open_dataset(config, pretrained, key), scorer, show, lengths)
    if bad:
        raise UserError("\n".join([f"{len(bad)} row(s) cannot be used:", *bad]))
    if note := ratio_note(config.algorithm, config.rollout):
        show(f"\n{note}")
    ranks = layout.ranks if layout else 1
    try:
        if layout is not None:
            require_devices(config, loader, device, layout, ranks)
        if config.rollout.engine == "vllm":
            ServerPool(config, pretrained, device, ranks if device.type == "cuda" else 0)
    except UserError as error:  # the config may be meant for another machine
        show(f"\nOn this machine alone it could not start. {error}")
    if device.type != "cuda":  # the estimate is for a GPU
        config = given.with_values({"model.dtype": given.model.dtype or "bfloat16"})
        loader = ModelLoader(pretrained, config.model, config.seed)
    show(f"\n{describe_memory(config, loader, device, layout, lengths)}")
    show("No faults found.")


def _check_rows(
    dataset: PromptDataset, scorer: Scorer, show: Callable[[str], None], all_lengths: list[int]
) -> list[str]:
    lengths = []
    bad = []
    overlong = 0
    first = None
    with ThreadPoolExecutor(4) as pool:
        for built in in_order((pool.submit(dataset.build, index) for index in range(len(dataset))), 8):
            if isinstance(built, Problem):
                first = first or built
                lengths.append(len(built.prompt))
            elif isinstance(built, PromptTooLong):
                overlong += 1
                show(f"dropped: {built}")
            else:
                bad.append(str(built))
    show(f"\n{dataset.key}: {len(dataset)} rows, {len(lengths)} usable, {overlong} too long, {len(bad)} bad")
    all_lengths += lengths
    if first is None:
        return bad or [f"every row of {dataset.key} is longer than data.max_prompt_tokens"]
    if not bad:
        dataset.vet()
    figures = zip(("shortest", "median", "95%", "longest"), np.percentile(lengths, [0, 50, 95, 100]), strict=True)
    show("prompt tokens: " + ", ".join(f"{name} {value:.0f}" for name, value in figures))
    show(f"row {first.row} as the model sees it, before its placeholders are expanded:\n{first.text}")
    response = f"\\boxed{{{first.task.answer}}}"
    texts = [response] + [f"Another response, number {number}." for number in range(1, scorer.config.rollout.group)]
    ids = dataset.builder.tokenizer(
        [text.encode(errors="replace").decode() for text in texts], add_special_tokens=False
    )
    verdicts = scorer.submit(first.task, list(map(Answer, texts, ids["input_ids"]))).result()
    if verdicts[0].error and not verdicts[0].error.endswith("returned None"):
        raise UserError(f"reward: it fails on {dataset.table.where(first.row)}. {verdicts[0].error}")
    show(f"reward for the response {brief(response)}: {verdicts[0].score}")
    return bad
