"""Logs what `refine` has read. Kernels do the counting, and their tallies come over without a wait."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from kvcache.audit.writer import Log
from kvcache.clock import Interval
from kvcache.kernels.refine import TALLY_LONGS, Refined


class RefineWatch:
    def __init__(self, log: Log, ledgers: Sequence[torch.Tensor]) -> None:
        self._log, self._ledgers = log, ledgers
        self._logged, self._steps = np.zeros(TALLY_LONGS, np.int64), 0
        self._asked: tuple[int, np.ndarray, Interval] | None = None
        self.share: float | None = None  # of the latest event

    def step(self, tokens: int) -> None:
        """After each decode step. The events come after steps 1, 2, 4, 8 and so on."""
        self._steps += 1
        if self._steps.bit_count() == 1:
            self.ask(tokens)
        self.collect()

    def ask(self, tokens: int) -> None:
        if self._asked is None:
            with _disable_current_modes():  # or the rehearsal of a graph would take this copy for part of the step
                tally = torch.stack([ledger[:TALLY_LONGS] for ledger in self._ledgers]).sum(0)
                copy = tally.to("cpu", non_blocking=tally.is_cuda).numpy()
            self._asked = tokens, copy, Interval(tally.device, calls=0)

    def collect(self, wait: bool = False) -> None:
        if self._asked is None or not (wait or self._asked[2].ready()):
            return
        (tokens, copy, arrival), self._asked = self._asked, None
        arrival.ms()
        since, self._logged = Refined.of(copy - self._logged), copy
        if since.queries:
            self.share = since.share_read
            shares = {"share_read": round(since.share_read, 6), "exact_mass": round(since.exact_mass, 6)}
            self._log.write("refine", tokens=tokens, queries=since.queries, **shares)

    def close(self, tokens: int) -> None:
        self.collect(wait=True)
        self.ask(tokens)
        self.collect(wait=True)
