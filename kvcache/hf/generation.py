"""The forward passes that `generate` makes.

Left alone, it would skip as many tokens of the prompt as the cache holds, whatever they are. So the cache poses as
empty until the first pass, which then brings the whole prompt, and here we find out how much of it to skip.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcache.errors import InputError, UnsupportedError
from kvcache.hf import arguments, chunks, prefix, rope, transcript
from kvcache.hf.cache import AttachedCache, Run
from kvcache.hf.passes import Feeder
from kvcache.hf.transcript import PADDING, UNNAMED

_ROPE = "this model's RoPE rotates keys by the sequence's length, and the cached ones were rotated for another"


def prefill(model: Any, cache: AttachedCache, ids: Tensor, mask: Tensor | None, chunk: int = chunks.CHUNK) -> None:
    """Makes the cache hold this prompt, as `generate` would."""
    with torch.no_grad(), cache.running(Run(True, chunk)):
        model(input_ids=ids, attention_mask=mask, logits_to_keep=1, cache=cache)


def forward(feeder: Feeder, run: Run, given: dict[str, Any]) -> Any:
    cache, ids = feeder.cache, given.get("input_ids")
    if run.started and ids is not None and ids.shape[1] == given.get("logits_to_keep") and "position_ids" in given:
        return _carry_on(feeder, run, given, ids, run.reach + ids.shape[1])  # the tokens that `generate` has chosen

    arguments.check(feeder.model.config, given)
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if run.whole is None:
        cache.run = None  # nothing will tell us of this call's end, so its later passes are checked as plain ones
        run.whole = positions is not None and not positions[..., 0].any()
        run.whole &= mask is None or mask.shape == arguments.tokens(given).shape[:2]
    elif mask is not None and not mask[:, -1].all():
        raise UnsupportedError(
            "This prompt ends in padding, and the answer would follow that. "
            "Pad on the left: set the tokenizer's padding_side to 'left'."
        )
    first, run.started = not run.started, True
    if first and run.whole:
        return _prompt(feeder, run, given)
    repeats, rest = divmod(len(arguments.tokens(given)), cache.batch_size)
    if repeats > 1 and not rest:  # beams, or several sequences, for each row
        cache.batch_repeat_interleave(repeats)
    given, new = arguments.following(cache, given)
    return _carry_on(feeder, run, given, new, arguments.reach(cache, given))


def _carry_on(feeder: Feeder, run: Run, given: dict[str, Any], new: np.ndarray | Tensor, reach: int) -> Any:
    cache, scaling = feeder.cache, feeder.cache.scaling
    # Dynamic RoPE changes at every step, so there the old keys stay, as they do in transformers.
    if scaling and not scaling.slides and cache.stretch not in (scaling.stretch(reach), rope.MIXED) and cache.length:
        cache.start_again(cache.length, _ROPE, "Nothing is needed: it happens once in a sequence")
    if (owed := run.owed) is not None:
        run.owed, device = None, feeder.model.device
        ids, positions = torch.from_numpy(owed.clip(0)), transcript.positions_of(owed != PADDING, device)
        again = {"input_ids": ids.to(device, torch.long), "position_ids": positions, "logits_to_keep": 1}
        with rope.reaching(feeder.model, reach) if scaling else nullcontext():
            feeder.feed(again, owed, reach, run.chunk)
    run.reach = reach
    if new.shape[1] > 1 and new.shape[1] == given.get("logits_to_keep"):  # drafts, which a crop will follow
        cache.kv.retain()
    return feeder.feed(given, new, reach, run.chunk)


def _prompt(feeder: Feeder, run: Run, given: dict[str, Any]) -> Any:
    """Feeds each different row once, from where it leaves the cached tokens."""
    cache, tokens, mask = feeder.cache, arguments.tokens(given), given.get("attention_mask")
    if given.get("position_ids") is None:
        real = np.ones(tokens.shape[:2], bool) if mask is None else mask.bool().cpu().numpy()
        given = given | {"position_ids": transcript.positions_of(real, tokens.device)}
    prompt = transcript.of(tokens, mask, given["position_ids"], 0)
    firsts, sources = _distinct(prompt, tokens, given["position_ids"])
    given, prompt = chunks.rows(given, firsts), prompt[firsts]
    run.reach = arguments.reach(cache, given)

    outputs = given.get("logits_to_keep", 0)  # the last columns, which must be computed; 0 is all
    skippable = 0 if given.get("output_hidden_states") or not isinstance(outputs, int) else -outputs
    _keep_prefix(cache, prompt[:, :skippable], run.reach)
    start, rest = prefix.remainder(prompt, cache.transcript)
    output = feeder.feed(chunks.columns(given, slice(start, None)), rest[:, start:], run.reach, run.chunk)
    if run.drafting:
        cache.kv.retain()
    if len(firsts) == len(sources):
        return output
    cache.select(sources)
    return chunks.repeated(output, sources)


def _distinct(prompt: np.ndarray, tokens: Tensor, positions: Tensor) -> tuple[list[int], list[int]]:
    """The first row of each kind, and each row's place among those."""
    positions = positions.expand(*positions.shape[:-2], *prompt.shape)
    firsts: list[int] = []
    sources: list[int] = []
    kinds: dict[bytes, int] = {}

    def alike(one: int, other: int) -> bool:
        return tokens[one].equal(tokens[other]) and positions[..., one, :].equal(positions[..., other, :])

    for index, row in enumerate(prompt):
        key = row.tobytes()
        if key not in kinds or (UNNAMED in row and not alike(index, firsts[kinds[key]])):
            kinds[key] = len(firsts)
            firsts.append(index)
        sources.append(kinds[key])
    return firsts, sources


def _keep_prefix(cache: AttachedCache, prompt: np.ndarray, reach: int) -> None:
    """Gives the cache a row for each of the prompt's, which holds a prefix of it."""
    cached = cache.transcript
    rows, length = prefix.match(cached, prompt, padding_counts=bool(cache.recurrent))
    if length < cache.length and (UNNAMED in cached[:, length] or UNNAMED in prompt):
        reason = "tokens that came as embeddings, or at unusual positions, cannot be compared"
        cache.decline_reuse(0, reason, "Pass input_ids, with the position_ids that generate would give them")
    if length and cache.scaling and cache.scaling.stretch(reach) != cache.stretch:
        cache.decline_reuse(length, _ROPE, "Keep a cache for short prompts and one for long ones")
        length = 0
    try:
        cache.truncate(length)
    except (InputError, UnsupportedError) as refusal:
        cache.decline_reuse(length, refusal.reason, "Keep a fork() of the cache from the end of the shared text")
        cache.reset()
    cache.select(rows)
