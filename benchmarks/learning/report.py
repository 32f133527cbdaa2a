"""The learning benchmark's table and curves. Run alone, it draws those of the docs from `measured/`."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table, box

from benchmarks.learning.tasks import TASKS
from tapetum.run.folder import read_lines

DRAWN = {"tapetum": "tab:blue", "history": "tab:green", "trl": "tab:orange", "trl-vllm": "tab:red"}


def with_timings(runs, timings):
    """Where an arm was timed alone, its seconds are its steps times that."""
    alone = {(line["arm"], line["task"]): line["step_seconds"] for line in timings}
    for run in runs:
        for point in run["curve"] if (seconds := alone.get((run["arm"], run["task"]))) else ():
            point["seconds"] = point["step"] * seconds
    return runs


def curves_of(runs, task, arm):
    return [run["curve"] for run in runs if (run["task"], run["arm"]) == (task, arm)]


def mean_curve(curves):
    return [{key: fmean(one[key] for one in points) for key in points[0]} for points in zip(*curves, strict=False)]


def reaching(curve, target):
    """Where the line between two evaluations first crosses the target."""
    for before, after in pairwise(curve):
        if before["reward"] < target <= after["reward"]:
            share = (target - before["reward"]) / (after["reward"] - before["reward"])
            return {key: before[key] + share * (after[key] - before[key]) for key in before}
    return None


def show_table(runs):
    columns = "task", "arm", "steps", "s a step", "before", "after, by seed", "target", "completions to it", "seconds"
    table = Table(*columns, box=box.MARKDOWN)
    for task, (*_, target) in TASKS.items():
        for arm in dict.fromkeys(run["arm"] for run in runs if run["task"] == task):
            first, *_, last = mean = mean_curve(curves := curves_of(runs, task, arm))
            reached = reaching(mean, target)
            cells = [f"{reached['completions']:,.0f}"] if reached else ["not reached"]
            cells += [f"{reached['seconds']:.1f}"] if reached and "seconds" in reached else []
            ends = " ".join(f"{curve[-1]['reward']:.3f}" for curve in curves)
            speed = f"{last['step']:.0f}", f"{last['seconds'] / last['step']:.3f}" if "seconds" in last else ""
            table.add_row(task, arm, *speed, f"{first['reward']:.3f}", ends, str(target), *cells)
    Console(width=160).print(table)


def draw_curves(runs, path):
    """Each line is the mean of the seeds, in a band from the lowest to the highest."""
    figure = Figure((11, 6), layout="constrained")
    for axes, measure in zip(figure.subplots(2, len(TASKS), sharey="col"), ("seconds", "completions"), strict=True):
        for plot, (task, (*_, target)) in zip(axes, TASKS.items(), strict=True):
            plot.axhline(target, color="gray", linestyle=":")
            plot.set(title=task, xlabel=measure, ylabel="held-out reward")
            plot.locator_params("x", nbins=5)
            for arm, color in DRAWN.items():
                if (curves := curves_of(runs, task, arm)) and measure in curves[0][0]:
                    mean = mean_curve(curves)
                    along = [point[measure] for point in mean]
                    seeds = [[point["reward"] for point in points] for points in zip(*curves, strict=False)]
                    plot.fill_between(along, list(map(min, seeds)), list(map(max, seeds)), color=color, alpha=0.2, lw=0)
                    plot.plot(along, [point["reward"] for point in mean], color=color, label=arm)
                    plot.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def report(folder, picture):
    runs = with_timings(read_lines(folder / "curves.jsonl"), read_lines(folder / "timings.jsonl"))
    show_table(runs)
    draw_curves(runs, picture)


if __name__ == "__main__":
    report(Path(__file__).with_name("measured"), Path(__file__).parents[2] / "docs" / "learning.svg")
