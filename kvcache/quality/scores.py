"""Readers of one text, run side by side and compared token by token."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache.errors import UnsupportedError

Reader = Callable[[Tensor, int], Tensor]  # takes the next ids, and gives the logits of the last so many
EXACT = "the exact model"


class Scores(NamedTuple):
    mean_kl: float  # in nats, from the exact model's distribution
    p99_kl: float
    top1: float  # the share of tokens at which the likeliest next one is the exact model's
    perplexity: float


class Tally(NamedTuple):
    """One entry for each token that is scored."""

    kl: Tensor
    agrees: Tensor
    surprise: Tensor

    def scores(self) -> Scores:
        figures = self.kl.mean(), self.kl.quantile(0.99), self.agrees.mean(), self.surprise.mean().exp()
        return Scores(*map(float, figures))


@torch.no_grad()
def compare(
    readers: Mapping[str, Reader], ids: Tensor, steps: Iterable[slice], on_step: Callable[[int], None] | None = None
) -> dict[str, Tally]:
    """Scores the predictions of the second half of `ids`. The first reader is the reference.

    The steps cover all ids but the last. Only one step's logits are held, so the text's length costs no memory here.
    """
    first = len(ids) // 2
    columns = {name: torch.empty(len(Tally._fields), len(ids) - first, dtype=torch.float64) for name in readers}
    for step in steps:
        wanted = slice(max(step.start + 1, first), step.stop + 1)
        count, exact = wanted.stop - wanted.start, None
        for name, reader in readers.items():
            logits = reader(ids[step], max(count, 1))
            if count > 0:
                own = _log_probabilities(name, logits)
                exact = own if exact is None else exact
                columns[name][:, wanted.start - first : wanted.stop - first] = _figures(exact, own, ids[wanted])
        if on_step:
            on_step(step.stop)
    return {name: Tally(*column) for name, column in columns.items()}


def _log_probabilities(name: str, logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise UnsupportedError(f"The logits of {name} are not finite. If the dtype is float16, choose a wider one.")
    return logits.float().log_softmax(-1)


def _figures(exact: Tensor, own: Tensor, targets: Tensor) -> Tensor:
    kl = (exact - own).mul_(exact.exp()).sum(-1).clamp_min_(0)  # rounding can leave it just below
    surprise = -own.gather(-1, targets.to(own.device)[:, None])[:, 0]
    return torch.stack([kl, exact.argmax(-1) == own.argmax(-1), surprise]).cpu()
