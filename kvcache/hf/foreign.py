"""The geometry of a family that `attach` refuses. Where the config's usual fields might mislead, it gives none."""

from typing import Any, NoReturn

from kvcache.errors import UnsupportedError
from kvcache.geometry import Geometry

PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# Parts of field names, by what they give away.
_SIGNS = {
    "it caches a latent vector (MLA), not keys and values": ("kv_lora_rank",),
    "it has recurrent or linear-attention layers": ("mamba", "ssm_", "linear_", "state_size", "conv_", "lru_"),
    "it runs layers more than once": ("recurrent", "loop", "ut_steps"),
    "its layers share keys and values": ("kv_shared", "cla_share"),
    "it has cross-attention": ("is_encoder_decoder", "cross_attention"),
    "its layers are not all alike": (
        "heterogen",
        "global_head_dim",
        "v_head_dim",
        "block_configs",
        "window_size",
        "dense_attention",
    ),
}
_KEY_PROJECTIONS = ("k_proj",)
_FUSED_PROJECTIONS = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")


def peculiarity(config: Any, text: Any) -> str | None:
    """What sets this model's attention apart from the usual kind, if its config shows it."""
    fields = [name for each in (config, text) for name, value in vars(each).items() if value]
    for cause, signs in _SIGNS.items():
        if found := [name for name in fields if any(sign in name for sign in signs)]:
            return f"{cause}, as `{found[0]}` shows"
    other = set(getattr(text, "layer_types", None) or ()) - PLAIN_LAYERS
    return f"it has layers of the type {min(other)}" if other else None


def check_plain_attention(config: Any, text: Any) -> None:
    if cause := peculiarity(config, text):
        _refuse(cause)
    for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
        if not isinstance(getattr(text, name, None), int):
            _refuse(f"its config has no single {name}")


def geometry(text: Any, layers: list[Any] | None) -> Geometry:
    """It is checked against the projections in `layers`. With none to check, nothing is inferred."""
    q_heads, kv_heads = text.num_attention_heads, getattr(text, "num_key_value_heads", None)
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // q_heads
    if layers is None:
        if kv_heads is None:
            _refuse("its config lacks num_key_value_heads")
    elif not layers or not all(_projects(layer, q_heads, kv_heads or q_heads, head_dim) for layer in layers):
        _refuse("its layers do not have the attention heads that the config's usual fields describe")
    return Geometry(text.num_hidden_layers, q_heads, kv_heads or q_heads, head_dim, sliding_window=_windows(text))


def _projects(layer: Any, q_heads: int, kv_heads: int, head_dim: int) -> bool:
    """Whether the layer makes exactly one set of keys, of this size."""
    widths = dict.fromkeys(_KEY_PROJECTIONS, kv_heads) | dict.fromkeys(_FUSED_PROJECTIONS, q_heads + 2 * kv_heads)
    named = ((name.rpartition(".")[2], module) for name, module in layer.named_modules())
    return [widths[name] * head_dim == _outputs(module) for name, module in named if name in widths] == [True]


def _outputs(projection: Any) -> int | None:
    return getattr(projection, "out_features", getattr(projection, "nf", None))  # GPT-2's Conv1D has the second


def _windows(text: Any) -> list[int | None]:
    window = getattr(text, "sliding_window", None) if getattr(text, "use_sliding_window", True) else None
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return [window or None if kind == "sliding_attention" else None for kind in kinds]


def _refuse(cause: str) -> NoReturn:
    raise UnsupportedError(
        f"This model cannot be sized, and attach refuses it too: {cause}. "
        "If you know what its layers cache, pass that geometry to kvcache.plan in Python."
    )
