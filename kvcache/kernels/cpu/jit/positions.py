"""Which tokens a query reads from where, and where they lie: spec.py, store/ring.py and store/table.py restated."""

from kvcache.formats.layout import PAGE
from kvcache.kernels.cpu.jit.compiler import compiled, inlined
from kvcache.kernels.cpu.jit.memory import Record, as_longs

SINKS, BODY, RING = range(3)


@inlined
def length(call: Record, row: int) -> int:
    """The position of the row's first new token. Rows count from the call's first."""
    return as_longs(call.lengths)[call.first_row + row]


@compiled
def seen(call: Record, part: int, position: int) -> tuple[int, int]:
    """The start and the stop of the tokens of a part that the query at `position` sees. Neither ever falls."""
    if part == SINKS:
        return 0, min(call.sinks, position + 1)
    start, sealed = max(position - call.window + 1, call.sinks), max(position - call.tail, 0) // PAGE * PAGE
    return (start, sealed) if part == BODY else (max(start, sealed), position + 1)


@inlined
def seen_by_any(call: Record, part: int, row: int) -> tuple[int, int]:
    """From the first to the last token of a part that a row's new queries see."""
    start, stop = 0, 0
    for position in range(length(call, row), length(call, row) + call.tokens):
        first, last = seen(call, part, position)
        if first < last:
            start, stop = start if stop else first, last
    return start, stop


@inlined
def ring_slot(call: Record, row: int, head: int, position: int) -> int:
    """Counts from the start of a whole field of the ring."""
    slot = position if position < call.sinks else call.sink_slots + position % call.ring_slots
    return ((call.first_row + row) * call.kv_heads + head) * (call.sink_slots + call.ring_slots) + slot


@inlined
def slot_address(call: Record, row: int, number: int, column: int) -> int:
    directory = as_longs(call.directory)
    entry = (number & directory[1]) * (2 if call.ledger else 1) + column
    return as_longs(directory[0])[entry * call.batch + call.first_row + row]


@inlined
def page_address(call: Record, plan: Record, row: int, head: int, number: int) -> int:
    return slot_address(call, row, number, 0) + head * plan.page_bytes
