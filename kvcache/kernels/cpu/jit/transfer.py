"""Between the caller's tensors, which have any strides, and the kernel's own rows."""

from kvcache.kernels.cpu.jit import elements, positions
from kvcache.kernels.cpu.jit.compiler import compiled, inlined
from kvcache.kernels.cpu.jit.memory import Bytes, Floats, Record, as_bytes, as_floats
from kvcache.kernels.cpu.jit.softmax import MASS, VALUES, lift, log_sum
from kvcache.kernels.cpu.jit.vectors import LANES, fma, load, splat, store, total
from kvcache.kernels.cpu.jit.workspace import Workspace
from kvcache.kernels.cpu.plan import BFLOAT16, FLOAT32


@inlined
def _locate(view: Record, row: int, head: int, token: int, kind: int) -> Bytes:
    return as_bytes(view.at + (row * view.row + head * view.head + token * view.token) * elements.item_bytes(kind))


@compiled
def _gather(target: Bytes, side: Record, view: Record, row: int, head: int, token: int, kind: int) -> None:
    """One head of one token, padded with zeros to the side's width."""
    for at in range(side.dim * elements.item_bytes(kind), side.width * elements.item_bytes(kind)):
        target[at] = 0
    elements.copy(target, 1, _locate(view, row, head, token, kind), view.channel, side.dim, kind)


@inlined
def load_queries(call: Record, plan: Record, work: Workspace, row: int, head: int) -> None:
    staged, width = as_bytes(work.factors), plan.k.width
    for query in range(work.queries):
        _gather(staged, plan.k, call.q, row, head * call.group + query % call.group, query // call.group, plan.kind)
        for channel in range(0, width, LANES):
            store(work.q + query * width + channel, elements.read(staged, channel, plan.kind))


@inlined
def _store_energy(target: Bytes, q: Floats, group: int, width: int) -> None:
    for channel in range(0, width, LANES):
        energy = splat(0.0)
        for member in range(group):
            value = load(q + member * width + channel)
            energy = fma(value, value, energy)
        elements.write(target, channel, BFLOAT16, energy / group)


@inlined
def append(call: Record, plan: Record, work: Workspace, row: int, head: int) -> None:
    """Writes the new tokens to the ring. The queries must be loaded."""
    k, v, size = plan.k, plan.v, elements.item_bytes(plan.kind)
    for token in range(call.tokens):
        slot = positions.ring_slot(call, row, head, positions.length(call, row) + token)
        _gather(as_bytes(call.ring_k + slot * k.width * size), k, call.k, row, head, token, plan.kind)
        _gather(as_bytes(call.ring_v + slot * v.width * size), v, call.v, row, head, token, plan.kind)
        if call.ring_energy:
            energy = as_bytes(call.ring_energy + slot * k.width * elements.item_bytes(BFLOAT16))
            _store_energy(energy, work.q + token * call.group * k.width, call.group, k.width)


@inlined
def add_sink_logit(call: Record, plan: Record, state: Floats, q_head: int) -> None:
    if call.sink_logits:
        weight = lift(state, plan.v.width, as_floats(call.sink_logits)[q_head])
        state[MASS] += total(weight) / LANES


@inlined
def store_result(call: Record, plan: Record, state: Floats, row: int, q_head: int, token: int) -> None:
    """Closes one query's softmax, and spends its state."""
    width, staged = plan.v.width, as_bytes(state + VALUES)
    mass = total(load(state + MASS))
    for channel in range(0, width, LANES):
        elements.write(staged, channel, plan.kind, load(state + VALUES + channel) / mass)
    elements.copy(_locate(call.out, row, q_head, token, plan.kind), call.out.channel, staged, 1, plan.v.dim, plan.kind)
    if call.lse.at:
        as_floats(_locate(call.lse, row, q_head, token, FLOAT32))[0] = log_sum(state)
