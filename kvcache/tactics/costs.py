"""The cost of one layer's decode step under each tactic, in milliseconds."""

from dataclasses import dataclass

from kvcache.tactics.records import CPU_TAIL, IN_PLACE, RESIDENT, STAGED, Group, Probe, Situation


class NotModelledError(Exception):
    """A probe that a cost needs gave 0.0."""


@dataclass(frozen=True)
class Costs:
    situation: Situation
    group: Group
    near: int  # bytes of pages in VRAM
    far: int  # and on the host
    lane: int

    def of(self, tactic: str) -> float:
        """Raises NotModelledError."""
        costs = {RESIDENT: self._resident, IN_PLACE: self._in_place, STAGED: self._staged, CPU_TAIL: self._cpu_tail}
        return costs[tactic]()

    def _probe(self, kind: str) -> Probe:
        probe = self.situation.probe(kind, self.group)
        if probe.ms(self.group.slot_bytes) <= 0:
            raise NotModelledError(f"{kind} is not modelled, as {probe.reason or 'it took no time'}")
        return probe

    def _kernel(self) -> Probe:
        return self._probe("cpu_attention" if self.situation.route == "cpu" else "gpu_attention")

    def _resident(self) -> float:
        """With `refine` the probe times three passes and no fetch. The last is half of that, and overlaps the fetch."""
        passes = self._kernel().ms(self.near + self.far)
        if self.situation.route == "cpu":
            return passes + self._fetch()
        return max(passes, passes / 2 + self._fetch())

    def _fetch(self) -> float:
        """The exact rows that `refine` reads. Scattered rows cross the link about as fast as a copy."""
        if not (nbytes := self.group.pages * self.group.fetched_bytes):
            return 0.0
        if self.situation.route == "cpu":
            return self._kernel().ms(nbytes) - self._kernel().ms(0)
        return self._probe("link_copy").ms(nbytes)

    def _in_place(self) -> float:
        """Some warps read the link while the others read VRAM."""
        if self.situation.route == "cpu" or not self.far:
            return self._resident()
        return max(self._resident(), self._probe("link_read").ms(self.far) + self._fetch())

    def _staged(self) -> float:
        """The copy runs while the layer before reads its weights, but must share the link with what is not staged."""
        if not self.far:
            return self._resident()
        staged = min(self.far, self.lane)
        in_place = self._probe("link_read").ms(self.far - staged) if staged < self.far else 0.0
        in_place += self._fetch()
        hidden = self._kernel().ms(self.situation.weight_bytes) - self._kernel().ms(0)
        hidden /= 2 if self.group.fetched_bytes else 1  # weights are read once
        return max(self._resident(), in_place, self._probe("link_copy").ms(staged) + in_place - hidden)

    def _cpu_tail(self) -> float:
        near, far = self._kernel().ms(self.near), self._probe("cpu_attention").ms(self.far)
        if self.situation.route == "cpu":
            return near + far
        return max(near, far) + self._probe("round_trip").ms(0)
