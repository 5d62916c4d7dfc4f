"""What stops a capture on a real device. The meta device stands in for one, as it is not the host."""

import gc

import pytest
import torch

from kvcache import capture, graphed
from kvcache.placement.staged import Lane

META = torch.device("meta")
PINNED, PAGEABLE = torch.ones(4), torch.ones(4)
STEPS = {
    "staging": (lambda x: Lane(4, torch.device("cpu")).fill([(x, PINNED)], 1), ""),
    "a scalar as an operand": (lambda x: x * PAGEABLE[0], ""),
    "an empty mask that is moved": (lambda x: PAGEABLE[:0].to(META), ""),
    "a copy that waits": (lambda x: x.copy_(PINNED), "aten.copy_"),
    "pageable memory": (lambda x: x.copy_(PAGEABLE, non_blocking=True), "aten.copy_"),
    "a scalar that is moved": (lambda x: PAGEABLE[0].to(META), "aten._to_copy"),
}


@pytest.mark.parametrize("name", STEPS)
def test_only_copies_that_a_graph_cannot_hold_are_noted(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: x is PINNED)
    (step, found), watch = STEPS[name], graphed._Watch(META)
    with watch:
        step(torch.empty(4, device=META))
    assert watch.found == found


def test_no_garbage_is_collected_during_a_capture():
    with capture._undisturbed():
        assert not gc.isenabled()
    assert gc.isenabled()
