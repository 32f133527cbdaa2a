"""`tapetum check`: vet the config, every row and the reward, without loading weights."""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np

from tapetum.algorithm.advantages import custom_advantage
from tapetum.algorithm.objectives import build_objective, ratio_note
from tapetum.config.schema import Config
from tapetum.data.cells import find
from tapetum.data.dataset import PromptDataset
from tapetum.data.messages import read_turns
from tapetum.data.tables import open_table
from tapetum.envs.pool import EnvironmentPool
from tapetum.errors import PromptTooLong, RowError, UserError, brief
from tapetum.model.load import ModelLoader
from tapetum.parallel.layout import choose_layout
from tapetum.rewards.conventions import Answer
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import SequenceId, Turn
from tapetum.rollout.episode import LiveEpisode
from tapetum.rollout.vllm.pool import ServerPool, require_supported
from tapetum.run.monitors import import_trackers
from tapetum.trainer.build import open_datasets, open_teacher_views
from tapetum.trainer.callbacks import Callbacks
from tapetum.trainer.memory import describe_memory
from tapetum.trainer.preflight import require_devices
from tapetum.trainer.setup import (
    open_dataset,
    open_environments,
    open_model,
    plain_path_note,
    resolve_training,
    vet_machine,
)
from tapetum.trainer.teaching import open_teacher
from tapetum.types import Problem, Segment, Transcript
from tapetum.utils.device import pick_device
from tapetum.utils.threads import in_order


def _looks_supervised(config: Config) -> bool:
    """It has nothing to score with, and its first row has a reply."""
    sources = config.data.sources("data.train")
    if not sources or config.multi_turn or config.teacher.path or any(config.rewards("data.train").values()):
        return False
    data = config.data.with_values(sources[0].reading)
    with suppress(RowError):
        row, _ = open_table(sources[0].path, "data.train").read(0)
        turns = read_turns(find(row, "prompt", data) or "")
        replied = isinstance(turns, list) and any(turn["role"] == "assistant" for turn in turns)
        return replied or find(row, "response", data) is not None or "sft" in config.model_fields_set
    return False


def check(given: Config, show: Callable[[str], None]) -> None:
    import_trackers(given)
    if _looks_supervised(given):
        given = given.with_values({"method": "sft"})
    Callbacks(given)
    build_objective(given)
    custom_advantage(given.algorithm)
    with closing(Scorer(given)) as scorer, ExitStack() as cleanup:
        config = resolve_training(given)
        device = pick_device(config.device)
        vet_machine(config)
        loader = open_model(config)
        pretrained = loader.pretrained
        environments = open_environments(config, pretrained, cleanup)
        scorer.wait_until_loaded()
        show(f"model: {pretrained.name} ({pretrained.spec.config.model_type}), {config.model.dtype} on {device}")
        if note := plain_path_note(pretrained):
            show(note)
        layout = choose_layout(config, pretrained.spec, None)
        if config.rollout.engine == "vllm":
            require_supported(config, pretrained)
        teacher = open_teacher(config, pretrained)
        lengths: list[int] = []
        bad = []
        if config.data.train is None and config.data.eval is not None and config.method == "grpo":
            datasets = [open_dataset(config, pretrained, "data.eval")]
        else:
            datasets = list(open_datasets(config, pretrained).values())
            open_teacher_views(config, teacher, 0)
        for dataset in datasets:
            before = len(lengths)
            for number in range(len(dataset.sets)):
                bad += _check_rows(dataset, number, scorer, environments, show, lengths)
            if len(dataset.sets) > 1:
                show(f"\n{dataset.key}, all sets: {len(dataset)} rows, {len(lengths) - before} usable")
        show(f"\n{config.steps} steps at a learning rate of {config.optim.lr:g}")
        if config.epochs:
            show(f"epochs={config.epochs:g} is {config.steps} steps")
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
    dataset: PromptDataset,
    number: int,
    scorer: Scorer,
    environments: EnvironmentPool | None,
    show: Callable[[str], None],
    all_lengths: list[int],
) -> list[str]:
    lengths = []
    bad = []
    overlong = 0
    first = None
    rows = dataset.sets[number]
    indices = range(*dataset.starts[number : number + 2])
    with ThreadPoolExecutor(4) as pool:
        for built in in_order((pool.submit(dataset.build, index) for index in indices), 8):
            if isinstance(built, Problem):
                first = first or built
                lengths.append(len(built.prompt) + len(built.reply or ()))
            elif isinstance(built, PromptTooLong):
                overlong += 1
                show(f"dropped: {built}")
            else:
                bad.append(str(built))
    show(f"\n{rows.label}: {len(rows)} rows, {len(lengths)} usable, {overlong} too long, {len(bad)} bad")
    all_lengths += lengths
    if first is None:
        return bad or [f"every row of {rows.label} is longer than data.max_prompt_tokens"]
    if not bad:
        rows.vet()
    figures = zip(("shortest", "median", "95%", "longest"), np.percentile(lengths, [0, 50, 95, 100]), strict=True)
    show(f"{'row' if first.reply else 'prompt'} tokens: " + ", ".join(f"{name} {value:.0f}" for name, value in figures))
    if first.reply is not None:
        show(f"row {first.task.set_row} as the model sees it, with what is trained on between [[ and ]]:")
        show(first.text + "".join(_marked(segment, dataset) for segment in first.reply.segments))
        return bad
    response = f"\\boxed{{{first.task.answer}}}".encode(errors="replace").decode()
    transcript = None
    if environments is None:
        show(f"row {first.task.set_row} as the model sees it, before its placeholders are expanded:\n{first.text}")
    else:
        transcript = _play_scripted(first, response, dataset, environments, scorer.wants_environments(), show)
    if not scorer.config.rewards(dataset.key).get(rows.name) and environments is None:
        return bad
    texts = [response] + [f"Another response, number {number}." for number in range(1, scorer.config.rollout.group)]
    ids = dataset.builder.tokenizer(texts, add_special_tokens=False)["input_ids"]
    answers = [Answer(text, own, transcript) for text, own in zip(texts, ids, strict=True)]
    verdicts = scorer.submit(first.task, answers).result()
    if verdicts[0].error and not verdicts[0].error.endswith("returned None"):
        raise UserError(f"reward: it fails on {dataset.where(first.row)}. {verdicts[0].error}")
    show(f"reward for the response {brief(response)}: {verdicts[0].score}")
    return bad


def _marked(segment: Segment, dataset: PromptDataset) -> str:
    text = re.sub(r"(<[^<>]+>)\1+", r"\1", dataset.builder.pretrained.spell(segment.ids.tolist()))
    return text if segment.logprobs is None else f"[[{text}]]"


def _play_scripted(
    problem: Problem,
    response: str,
    dataset: PromptDataset,
    pool: EnvironmentPool,
    snapshot: bool,
    show: Callable[[str], None],
) -> Transcript:
    """One turn, which calls the first tool if there is one, and then the response until the episode is over."""
    builder = dataset.builder
    schemas = pool.tool_schemas()
    live = LiveEpisode(problem, 0, pool, builder, snapshot)
    live.reset()
    live.open()
    show(f"row {problem.row} as the model sees it, before its placeholders are expanded:\n{live.problem.text}")
    script = [response]
    if schemas:
        script.insert(0, f"</think><tool_call>{json.dumps(_example_call(schemas[0]['function']))}</tool_call>")
    for text in script:
        ids = builder.tokenizer(text, add_special_tokens=False)["input_ids"]
        following = live.advance(Turn(SequenceId(0, 0), Segment.sampled(ids, [0] * len(ids), 0), truncated=False))
        if live.episode.error:
            raise UserError(f"{live.episode.error} ({dataset.where(problem.row)})")
        show(f"scripted turn: {brief(text, 300)}")
        if following is None:
            show(f"the episode ends, with a reward of its own of {live.transcript.reward}")
            return live.transcript
        observed = builder.pretrained.spell(live.episode.segments[-1].ids.tolist())
        show("the model then sees: " + brief(re.sub(r"(<[^<>]+>)\1+", r"\1", observed), 2000))
    live.finish()
    if live.episode.error:
        raise UserError(f"{live.episode.error} ({dataset.where(problem.row)})")
    return live.transcript


def _example_call(function: dict[str, Any]) -> dict[str, Any]:
    examples = {"integer": 1, "number": 1, "boolean": True, "array": [0, 0, 100, 100], "object": {}}
    parameters = function.get("parameters") or {}
    arguments = {}
    for name in parameters.get("required", ()):
        described = parameters["properties"][name]
        arguments[name] = (described.get("enum") or [examples.get(str(described.get("type")), "text")])[0]
    return {"name": function["name"], "arguments": arguments}
