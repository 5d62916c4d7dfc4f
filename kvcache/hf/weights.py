"""The bytes that a model's weights take. A skeleton, which has their shapes alone, will do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvcache.hf import ranks

_METHOD_BITS = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4}
_SCALE_BITS = 0.25  # a weight's share of its group's scale and zero point, at the usual group sizes


class Weights(NamedTuple):
    read: int  # by a token, in all the layers
    total: int
    notes: tuple[str, ...] = ()


def held(module: Any) -> int:
    """In this process. Buffers count too, as GPTQ and AWQ keep their packed weights in them."""
    return sum(ranks.local(tensor).nbytes for tensor in (*module.parameters(), *module.buffers()))


def read_by_a_token(layers: list[Any], config: Any) -> int:
    """Of a mixture of experts, only those that it is routed to."""
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    modules = (module for layer in layers for name, module in layer.named_modules() if name.split(".")[-1] == "experts")
    experts = [(held(module), getattr(module, "num_experts", None)) for module in modules]
    idle = sum(size * max(count - chosen, 0) // count for size, count in experts if count and chosen)
    return sum(map(held, layers)) - idle


def count(skeleton: Any, layers: list[Any], quantization: Any) -> Weights:
    """In the total, tied weights count once, and every expert counts."""
    read, total = read_by_a_token(layers, skeleton.config.get_text_config(decoder=True)), held(skeleton)
    if not quantization:
        return Weights(read, total)
    if (bits := _bits(quantization.to_dict() if hasattr(quantization, "to_dict") else quantization)) is None:
        note = "The quantization_config gives no width, so the weights are counted unquantized. --weights sets them."
        return Weights(read, total, (note,))
    saved = sum(_saving(layer, bits) for layer in layers)
    note = f"The weights are an estimate, with the layers' matrices at {bits:g} bits. --weights sets them."
    return Weights(read - read * saved // sum(map(held, layers)), total - saved, (note,))


def _saving(layer: Any, bits: float) -> int:
    """Quantizers leave embeddings, the output head, norms and biases as they are."""
    matrices = [weight for weight in layer.parameters() if weight.ndim > 1]
    return sum(matrix.nbytes - int(matrix.numel() * (bits + _SCALE_BITS) / 8) for matrix in matrices)


def _bits(fields: Any) -> float | None:
    """Each method has its own way of saying it."""
    match fields:
        case {"load_in_4bit": True}:
            return 4
        case {"load_in_8bit": True}:
            return 8
        case {"bits": int(bits) | float(bits)} | {"weights": {"num_bits": int(bits)}} if 0 < bits <= 16:
            return bits
        case {"config_groups": Mapping() as groups}:
            return max(filter(None, map(_bits, groups.values())), default=None)
        case {"quant_method": str(method)}:
            return _METHOD_BITS.get(method)
    return None
