"""Watches a running cache. Its events thin out geometrically, and it never waits for the device."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from kvcache.audit.refining import RefineWatch
from kvcache.audit.writer import Log
from kvcache.blueprint import Memory
from kvcache.clock import Interval
from kvcache.kernels.call import Decode
from kvcache.layer import Layer
from kvcache.placement.planner import Planner
from kvcache.spec import DECODE_TOKENS
from kvcache.stopwatch import Stopwatch
from kvcache.store.layer import Cut
from kvcache.tactics import select

_SAMPLES = 4  # steps in a row are timed, from step 4, 16, 64 and so on
_MEMORY_GROWTH = 1.1


def _sampled(step: int) -> bool:
    burst = step // _SAMPLES
    return burst.bit_count() == 1 and burst.bit_length() % 2 == 1


class Recorder:
    def __init__(
        self, log: Log, layers: Sequence[Layer], planner: Planner, memory: Callable[[], Memory], op_timing: bool
    ) -> None:
        self._log, self._layers, self._planner, self._memory = log, layers, planner, memory
        self._watches = [Stopwatch(layer.store.device) for layer in layers] if op_timing else None
        self._steps = [0] * len(layers)
        self._expected: dict[int, tuple[tuple[int, ...], int, str, float]] = {}
        self._samples: list[tuple[int, Interval]] = []
        self._spilled: set[int] = set()
        self._logged_tokens = 0
        ledgers = [layer.ledger for layer in layers if layer.ledger is not None]
        self._refining = RefineWatch(log, ledgers) if ledgers else None

    @contextmanager
    def call(self, index: int, operation: str, tokens: int) -> Iterator[None]:
        """Around each `attend` or `append`."""
        layer, step = self._layers[index], operation == "attend" and tokens == 1
        decode = layer.decode
        if step and decode and _sampled(self._steps[index]) and not self._watches:
            self._expected = self._expected or self._predict()
            layer.decode = partial(self._time, index, decode)
        else:
            self._collect()
        try:
            with self._watches[index].running(operation) if self._watches else nullcontext():
                yield
        finally:
            layer.decode = decode
        self._steps[index] += step
        if self._refining and layer is self._layers[-1] and operation == "attend" and 0 < tokens <= DECODE_TOKENS:
            self._refining.step(layer.store.seen)

    def wants_eager(self, tokens: int) -> bool:
        """Whether it will time the next step, which it cannot do inside a graph."""
        return bool(self._watches) or (tokens == 1 and _sampled(self._steps[-1]))

    def replayed(self, tokens: int) -> None:
        """A step that made no calls."""
        self._steps = [steps + (tokens == 1) for steps in self._steps]
        if self._refining:
            self._refining.step(self._tokens)
        self._collect()

    def cut(self, before: int, cuts: Sequence[Cut]) -> None:
        """Tells of tokens that have come back from the body. With `refine` they come back exact."""
        spans = defaultdict[int, list[int]](list)
        for row, start, fields in (span for cut in cuts for span in cut.spans):
            spans[row] += start, start + fields[0].shape[2]
        if spans and not self._refining:
            inexact = [[row, min(ends), max(ends)] for row, ends in sorted(spans.items())]
            self._log.write("cut", tokens=self._tokens, removed=before - self._tokens, inexact=inexact)

    def _collect(self) -> None:
        if self._expected and all(sample.ready() for _, sample in self._samples):
            self._log_timing()

    def _time(self, index: int, decode: Decode, *arguments: Any) -> None:
        """The launch alone, which is what probes time: no sealing, and little Python."""
        store = self._layers[index].store
        interval = Interval(store.device)
        decode(*arguments)
        interval.stop()
        if len(arguments[1]) == store.batch:  # not one row of a padded step
            self._samples.append((index, interval))

    def review(self) -> None:
        """After a step in which pages changed."""
        spills = [index for index, layer in enumerate(self._layers) if layer.store.body.host_pages]
        first = [index for index in spills if index not in self._spilled]
        for index in first:
            store = self._layers[index].store
            pages = store.body.host_pages
            self._log.write("spill", layer=index, tokens=store.seen, pages=pages, bytes=pages * store.spec.slot_bytes)
        self._spilled = set(spills) if 2 * self._tokens < self._logged_tokens else self._spilled.union(spills)
        if first or not self._logged_tokens / 2 <= self._tokens < _MEMORY_GROWTH * self._logged_tokens:
            self.log_state()

    def close(self) -> None:
        self._log_timing()
        if self._refining:
            self._refining.close(self._tokens)
        self.log_state()
        self._log.write("close", tokens=self._tokens)

    @property
    def _tokens(self) -> int:
        return max(layer.store.seen for layer in self._layers)

    def _predict(self) -> dict[int, tuple[tuple[int, ...], int, str, float]]:
        """For each layer: those like it, the length, and the tactic in force with its cost at that length."""
        situation, tactics, expected = self._planner.situation(), self._planner.plan.tactics, {}
        if self._refining and self._refining.share is not None:  # the text decides how much is read
            factor = self._refining.share / self._layers[0].spec.refine
            groups = (replace(each, fetched_bytes=round(each.fetched_bytes * factor)) for each in situation.groups)
            situation = replace(situation, groups=tuple(groups))
        for choice in select(situation).choices:
            costs = {candidate.tactic: candidate.ms for candidate in choice.candidates}
            for layer in choice.layers:
                expected[layer] = choice.layers, situation.tokens, tactics[layer], costs[tactics[layer]]
        return expected

    def _log_timing(self) -> None:
        times = defaultdict(list)
        for index, sample in self._samples:
            times[self._expected[index]].append(sample.ms())
        for (layers, tokens, tactic, predicted), measured in times.items():
            self._log.write(
                "timing",
                layers=list(layers),
                tokens=tokens,
                tactic=tactic,
                predicted_ms=predicted,
                measured_ms=round(statistics.median(measured), 6),
                samples=len(measured),
            )
        self._expected, self._samples = {}, []

    def log_state(self) -> None:
        self._logged_tokens = self._tokens
        self._log.write("memory", tokens=self._tokens, **self._memory()._asdict())
        for index, watch in enumerate(self._watches or ()):
            ms = {operation: round(time, 4) for operation, time in watch.ms.items()}
            self._log.write("op_timing", layer=index, tokens=self._tokens, calls=watch.calls, ms=ms)
