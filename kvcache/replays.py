"""A cache inside a graph that its user replays. Replays run no Python, so the host reads its counts back."""

import torch

from kvcache.errors import InputError, UnsupportedError
from kvcache.spec import DECODE_TOKENS
from kvcache.stack import Stack
from kvcache.tactics.records import CPU_TAIL


def obstacle(stack: Stack, tokens: int) -> tuple[str, str] | None:
    """Why a step of this many tokens cannot be captured, and the remedy."""
    settings = stack.engines[0].blueprint.settings
    if any(engine.route.name != "cuda" for engine in stack.engines):
        return "only the cuda route decodes in one launch", "Mend what made the cache decline that route"
    if settings.tactic == CPU_TAIL:
        return f"{CPU_TAIL} waits for the CPU in each layer", "Choose another tactic"
    if tokens > DECODE_TOKENS:
        return f"a call of {tokens} tokens is a prefill", f"Capture steps of up to {DECODE_TOKENS}"
    if tokens > settings.tail + 1:
        return f"a step of {tokens} tokens may have to seal a page halfway", f"Raise `tail` to {tokens - 1}"
    return None


def check(stack: Stack, tokens: int, mask: torch.Tensor | None) -> None:
    """Refuses a call that a graph would replay wrongly."""
    found = obstacle(stack, tokens)
    if mask is not None:
        found = "a mask is read on the host", "Leave it out, as no decode step holds padding"
    elif stack.recording is None and any(engine.planner.plan.lane_bytes for engine in stack.engines):
        found = "staging changes the work of a step as pages spill", "Use graphed(), or leave out `weight_bytes`"
    if found:
        raise UnsupportedError(f"This call cannot be captured in a CUDA graph, because {found[0]}", found[1])


def catch_up(stack: Stack) -> None:
    """Counts what replays have stored. It waits for the device."""
    stores, overrun = [layer.store for layer in stack.layers], False
    for device in {store.device for store in stores}:
        here = [store for store in stores if store.device == device]
        numbers = torch.cat([part for store in here for part in (store.lengths, store.body.table.limits)])
        for store, (lengths, limits) in zip(here, numbers.view(len(here), 2, -1).tolist(), strict=True):
            overrun |= min(limits) < 0
            if lengths != store.counts or min(limits) < 0:
                store.catch_up(lengths)
    if overrun:
        stack.truncate(min(store.seen for store in stores))  # layers that had sealed ahead went on for longer
        raise InputError(
            "A graph was replayed past the tokens that prepare() had made room for. Those replays answered NaN and "
            f"stored nothing, and the cache holds {stack.length} tokens. Call prepare() before each replay."
        )
