"""`tapetum check`: vet the config, every row and the reward, without loading weights."""

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from tapetum.commands.rehearsal import Show, play_agent, play_environment, shown
from tapetum.config.load import completed
from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.tables import open_table
from tapetum.errors import PromptTooLong, RowError, UserError, as_text, brief, valid_text
from tapetum.interop.rows import Reading, read_example
from tapetum.memory.forecast import forecast
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.vllm.pool import ServerPool, require_supported
from tapetum.trainer.build import vet_training
from tapetum.trainer.callbacks import Callbacks
from tapetum.trainer.devices import require_ranks
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve_training
from tapetum.types import Answer, Problem
from tapetum.utils.device import ASSUMED_GPU, GIB, Room
from tapetum.utils.event_loop import in_order


def _apparent_method(config: Config) -> str:
    """Where there is nothing to score with, the first row's replies tell."""
    sources = config.data.sources("data.train")
    if config.method != "grpo" or not sources:
        return config.method
    if config.multi_turn or config.teacher.path or any(config.rewards("data.train").values()):
        return "grpo"
    data = config.data.reading(sources[0])
    with suppress(RowError):
        row, _ = open_table(sources[0].path, "data.train").read(0)
        if "sft" not in config.model_fields_set and "rejected" in read_example(row, data, Reading(2)).roles:
            return "dpo"
        if any(turn["role"] == "assistant" for turn in read_example(row, data, Reading(1)).turns):
            return "sft"
    return next((method for method in ("dpo", "sft") if method in config.model_fields_set), "grpo")


def check(given: Config, show: Show) -> None:
    if (method := _apparent_method(given)) != given.method:
        given = completed(given, {"method": method})
    with ExitStack() as cleanup:
        parts = Parts(config := resolve_training(given), cleanup)
        only_held_out = config.data.train is None and config.data.eval is not None and parts.method.on_policy
        if not only_held_out:
            parts.method.vet()
        scorer = parts.open_scorer()
        Callbacks(config)
        vet_training(parts)
        parts.start_user_code()
        parts.wait_for_user_code()
        spec = parts.loader.spec
        show(f"model: {parts.pretrained.name} ({spec.config.model_type}), {config.model.dtype} on {parts.device}")
        if spec.not_native:
            show(f"transformers runs it, which is slower: the native path does not have {spec.not_native}.")
        ranks = parts.layout.ranks if parts.layout else 1
        if config.rollout.engine == "vllm":
            require_supported(config, parts.pretrained)
        if not only_held_out and (for_teacher := parts.teacher_rows()):
            for rows in for_teacher.sets:
                show(f"{rows.label}, for the teacher: {rows.roles}")
        lengths: list[int] = []
        bad = []
        for dataset in [parts.dataset("data.eval")] if only_held_out else parts.datasets():
            before = len(lengths)
            for number in range(len(dataset.sets)):
                bad += parts.thread.run(_check_rows(parts, dataset, number, scorer, show, lengths))
            if len(dataset.sets) > 1:
                show(f"\n{dataset.key}, all sets: {len(dataset)} rows, {len(lengths) - before} usable")
    show(f"\n{config.steps} steps at a learning rate of {config.optim.lr:g}")
    if config.epochs:
        show(f"epochs={config.epochs:g} is {config.steps} steps")
    if bad:
        raise UserError("\n".join([f"{len(bad)} row(s) cannot be used:", *bad]))
    if note := parts.method.note():
        show(f"\n{note}")
    try:
        if parts.layout is not None:
            require_ranks(config, parts.device, parts.memory, ranks)
        if config.rollout.engine == "vllm":
            ServerPool(config, parts.pretrained, parts.device, ranks if parts.device.type == "cuda" else 0)
    except UserError as error:  # the config may be meant for another machine
        show(f"\nOn this machine alone it could not start. {error}")
    if parts.device.type != "cuda":
        parts = Parts(completed(config, {"model.dtype": given.model.dtype or "bfloat16"}), ExitStack())
    show(f"\n{describe_memory(parts, lengths)}")
    show("No faults found.")


def expected_memory(parts: Parts, room: Room, lengths: list[int]) -> dict[str, int]:
    """Bytes by use, for rows of these lengths whose completions run to their limit."""
    config, method = parts.config, parts.method
    sampled = config.rollout.group * (config.rollout.max_episode_tokens or config.longest_episode) * method.on_policy
    model = parts.loader.skeleton(from_config=True)
    return forecast(parts.plan_memory(room), config, model, parts.layout, method.rows_per_step, lengths, sampled)


def describe_memory(parts: Parts, lengths: list[int], room: Room | None = None) -> str:
    on_gpu = parts.device.type == "cuda"
    room = room or (Room.of(parts.device) if on_gpu else Room.of_gpu(ASSUMED_GPU))
    sizes = expected_memory(parts, room, lengths)
    total = sum(sizes.values())
    uses = ", ".join(f"{use} {size / GIB:.1f}" for use, size in sizes.items())
    lines = [
        f"{parts.layout or 'one process'}: about {total / GIB:.1f} GiB of a GPU's {room.capacity / GIB:.0f} ({uses})"
    ]
    if (plan := parts.plan_memory(room)).cache:
        kept = f"{plan.cache_in_update / GIB:.1f} during an update"
        lines.append(f"The sampler's cache may hold {plan.cache / GIB:.1f} GiB, and {kept}.")
    if not on_gpu:
        lines.append(f"That is for a GPU in {parts.config.model.dtype}; this machine has none.")
    if not room.holds(total):
        lines.append(f"That does not fit. {_advice(parts, room, lengths)}")
    return "\n".join(lines)


def _advice(parts: Parts, room: Room, lengths: list[int]) -> str:
    lora = {} if parts.config.model.lora.enabled else {"model.lora.rank": 16}
    choices: list[dict[str, Any]] = [{"optim.offload": True}, lora, {**lora, "model.quantize": "int4"}]
    fitting = []
    for keys in filter(None, choices):
        with suppress(UserError):  # this run cannot have them
            total = sum(expected_memory(Parts(completed(parts.config, keys), ExitStack()), room, lengths).values())
            words = " ".join(f"{key}={str(value).lower()}" for key, value in keys.items())
            fitting += [f"{words} ({total / GIB:.1f} GiB)"] if room.holds(total) else []
    if fitting:
        return f"It would with {', or '.join(fitting)}."
    return "Use more ranks, rollout.engine=vllm on other GPUs, or a smaller model."


async def _check_rows(
    parts: Parts, dataset: PromptDataset, number: int, scorer: Scorer, show: Show, all_lengths: list[int]
) -> list[str]:
    lengths = []
    bad = []
    overlong = 0
    first = None
    rows = dataset.sets[number]
    async for built in in_order(map(dataset.build, range(*dataset.starts[number : number + 2])), 16):
        if isinstance(built, Problem):
            first = first or built
            lengths.append(len(built.prompt) + sum(map(len, built.replies)))
        elif isinstance(built, PromptTooLong):
            overlong += 1
            show(f"dropped: {built}")
        else:
            bad.append(str(built))
    show(f"\n{rows.label}: {len(rows)} rows, {len(lengths)} usable, {overlong} too long, {len(bad)} bad")
    all_lengths.extend(lengths)
    if first is None:
        return bad or [f"every row of {rows.label} is longer than {dataset.builder.limit_name}"]
    if not bad:
        rows.vet()
        show(rows.roles)
    figures = zip(("shortest", "median", "95%", "longest"), np.percentile(lengths, [0, 50, 95, 100]), strict=True)
    show(f"{'row' if first.replies else 'prompt'} tokens: " + ", ".join(f"{name} {x:.0f}" for name, x in figures))
    kinds = ["'s chosen reply", "'s rejected reply"] if dataset.replies == 2 else [""]
    for reply, kind in zip(first.replies, kinds, strict=False):
        show(f"row {first.task.set_row}{kind} as the model sees it, with what is trained on between [[ and ]]:")
        texts = [(shown(parts, segment), segment.is_sampled) for segment in reply.segments]
        show(first.text + "".join(f"[[{text}]]" if trained else text for text, trained in texts))
    if not first.replies:
        await _check_reward(parts, first, dataset.where(first.row), scorer, show)
    return bad


async def _check_reward(parts: Parts, problem: Problem, where: str, scorer: Scorer, show: Show) -> None:
    task = problem.task
    response = valid_text(f"\\boxed{{{as_text(task.answer)}}}")
    transcript = None
    if parts.agents is not None:
        if failure := (transcript := await play_agent(parts, problem, response, scorer, show)).failure:
            raise UserError(f"{failure.error} ({where})")
    elif parts.environments is None:
        show(f"row {task.set_row} as the model sees it, before its placeholders are expanded:\n{problem.text}")
        if not parts.config.rewards(task.key).get(task.set_name):
            return
    elif failure := (transcript := await play_environment(parts, problem, response, scorer, show)).failure:
        raise UserError(f"{failure.error} ({where})")
    texts = [response] + [f"Another response, number {number}." for number in range(1, parts.config.rollout.group)]
    ids = parts.pretrained.tokenizer(texts, add_special_tokens=False)["input_ids"]
    verdict, *_ = await scorer.score(
        task, [Answer(text, own, transcript) for text, own in zip(texts, ids, strict=True)]
    )
    if verdict.error and not verdict.error.endswith("returned None"):
        raise UserError(f"reward: it fails on {where}. {verdict.error}")
    show(f"reward for the response {brief(response)}: {verdict.score}")
