"""How trees are shared out among micro-batches."""

import numpy as np

from tapetum.learn.packing import pack, tokens_in
from tapetum.types import Sample, Segment, Window


def tree(tokens):
    return [Sample.of(Window(Segment.text([1] * (tokens - 1)), (Segment.sampled([2, 3], [0.0] * 2, [0] * 2),), None))]


def sizes(rows):
    return sorted(sum(map(tokens_in, row)) for row in rows)


def test_no_small_row_is_left_over():
    assert sizes(pack([tree(10) for _ in range(41)], 100, 100)) == [80, 80, 80, 80, 90]


def test_each_tree_is_placed_once_and_only_a_lone_one_passes_the_target():
    rng = np.random.default_rng(0)
    for count in range(40):
        trees = [tree(tokens) for tokens in rng.integers(2, 130, count)]
        rows = pack(trees, 100, 200)
        assert sorted(id(own[0]) for row in rows for own in row) == sorted(id(own[0]) for own in trees)
        assert all(len(row) == 1 or 0 < sum(map(tokens_in, row)) <= 100 for row in rows)
