import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _draft(
    table: tl.tensor, factors: tl.tensor, contexts: tl.tensor, salts: tl.tensor, out: tl.tensor, SHIFT: tl.constexpr,
    TOKEN: tl.constexpr, MATCHES: tl.constexpr, CONTEXT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0)
    match = tl.arange(0, triton.next_power_of_2(MATCHES))
    place = tl.arange(0, 2 * CONTEXT)
    tokens = tl.load(contexts + sequence * CONTEXT + place, place < CONTEXT, 0)
    salt = tl.load(salts + sequence * MATCHES + match, match < MATCHES, 0)
    for start in range(WIDTH - 1):
        at = place[:, None] - start
        inside = (at >= 0) & (at < CONTEXT) & (match[None, :] < MATCHES)
        own = tl.load(factors + at * MATCHES + match[None, :], inside, 0)
        mixed = (tl.sum(tokens[:, None] * own, 0) + salt).to(tl.uint64)
        found = tl.load(table + (mixed >> SHIFT).to(tl.int64), match < MATCHES, 0).to(tl.uint64)
        found ^= mixed - (mixed & TOKEN)
        first = tl.min(tl.where((found <= TOKEN) & (match < MATCHES), match, 2 * MATCHES))
        guess = tl.max(tl.where(match == first, found.to(tl.int64), -1))
        tokens = tl.where(place == CONTEXT + start, guess, tokens)
    column = place - (CONTEXT - 1)
    tl.store(out + sequence * WIDTH + column, tokens, (column >= 0) & (column < WIDTH))


def draft(table: Tensor, factors: Tensor, contexts: Tensor, salts: Tensor, width: int, token_mask: int) -> Tensor:
    out = contexts.new_empty((len(contexts), width), dtype=torch.int64)
    shift = 65 - len(table).bit_length()
    _draft[(len(contexts),)](
        table, factors, contexts, salts, out, shift, token_mask, salts.shape[1], contexts.shape[1], width, num_warps=1
    )
    return out
