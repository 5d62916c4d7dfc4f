"""How to cut a text into calls, so that each query reads what it would in decoding.

A prefill reads its own tokens exactly, so one long call would measure nothing. But all of its queries read the pages
that its first one does. So a call that ends where the body would grow equals decoding, and is far quicker.
"""

from collections.abc import Iterator, Sequence

from kvcache.formats.layout import PAGE
from kvcache.settings import Settings
from kvcache.spec import DECODE_TOKENS

# For each setting, the longest call that is known to equal decoding when it is used. Any other allows one token.
_LONGEST = {
    **dict.fromkeys(("k", "v", "tail", "sinks", "rollback", "window", "batch_invariant", "allow_generic"), PAGE),
    **dict.fromkeys(("vram", "host", "max_tokens", "vram_cells", "tactic", "audit"), PAGE),
    "refine": DECODE_TOKENS,
}


def longest_call(settings: Settings) -> int:
    """The most tokens of a step that a cache can take at once, and still read what decoding reads."""
    changed = {name for name, value in vars(settings).items() if value != getattr(type(settings), name)}
    return min((_LONGEST.get(name, 1) for name in changed), default=PAGE)


def first_coded(settings: Settings) -> int:
    """The position of the first query that reads a page. The body grows there, and every PAGE tokens after."""
    return settings.tail + PAGE


def steps(tokens: int, settings: Sequence[Settings]) -> Iterator[slice]:
    """Steps within which no body grows, under any of these settings."""
    start = 0
    while start < tokens:
        stop = min(tokens, start + PAGE, *(_next_growth(each, start) for each in settings))
        yield slice(start, stop)
        start = stop


def _next_growth(settings: Settings, position: int) -> int:
    return max(position + PAGE - (position - settings.tail) % PAGE, first_coded(settings))
