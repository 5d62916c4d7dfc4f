"""The bit-shift trellis. Each code is shifted into the low end of a window, and the window picks a level.

A row's *start* is what the window holds before its first code.
"""

import torch
from torch import Tensor

# The search keeps 64 bytes a value, where the workspace allows a codec about 20. So rows take turns.
_TURNS = 8
_LEAST_ROWS = 16


def search(targets: Tensor, book: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The uint8 codes [rows, width] and starts [rows, 1] whose levels lie nearest to `targets`.

    Targets and levels are small whole numbers in float32, so no sum is rounded.
    """
    found = [_viterbi(rows.T, book, bits) for rows in targets.split(max(len(targets) // _TURNS, _LEAST_ROWS))]
    codes, starts = (torch.cat(column, 1).T for column in zip(*found, strict=True))
    return codes.contiguous(), starts


def _viterbi(targets: Tensor, book: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A state is the part of a window that the next one keeps. Rows lie along the last axis."""
    (width, rows), states = targets.shape, len(book) >> bits
    costs, levels = targets.new_zeros(states, rows), book.view(states, -1, 1)
    dropped = targets.new_empty(width, states, rows, dtype=torch.uint8)
    for step, target in enumerate(targets.contiguous()):
        errors = target - levels
        torch.addcmul(costs[:, None], errors, errors, out=errors)
        costs, dropped[step] = errors.view(-1, states, rows).min(0)
        del errors
    state, path = costs.argmin(0, keepdim=True), []
    for choices in reversed(dropped.unbind()):
        path.append(state)
        state = state.add(choices.gather(0, state), alpha=states) >> bits
    return torch.cat(path[::-1]).to(torch.uint8) & (1 << bits) - 1, state.to(torch.uint8)


def windows(codes: Tensor, starts: Tensor, bits: int, start_bits: int) -> Tensor:
    """int16, in the shape of `codes`."""
    earlier = range(start_bits - bits, -1, -bits)
    stream = torch.cat([*(starts >> shift & (1 << bits) - 1 for shift in earlier), codes], -1)
    found = codes.short()
    for age in range(1, len(earlier) + 1):
        found.add_(stream[..., len(earlier) - age : -age], alpha=1 << bits * age)
    return found
