"""Tiny random models, and SmolLM2, for the tests of `attach` and the command line."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT = {"k": "f32", "v": "f32"}
VOCABULARY = 96
LIGHTHOUSE = (
    "The lighthouse keeper is called Marta Quill.\n"
    + "".join(f"On day {day} the sea was calm, and {day * 7 % 23} ships passed the point.\n" for day in range(1, 21))
    + "What is the lighthouse keeper called?"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}
_GEMMA4 = {
    "num_hidden_layers": 7,
    "num_kv_shared_layers": 3,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"] * 2 + ["full_attention"],
    "sliding_window": 40,
    "attention_k_eq_v": True,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
}
_FIELDS = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 24},
    "gemma2": _ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 9},
    "gemma4_text": _GEMMA4 | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _SHARED_EXPERT,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _HYBRID | _SHARED_EXPERT,
}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
# Multimodal models: the family of the language model inside, and the rest of the config.
WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {}),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "mistral3": ("ministral3", {"vision_config": _VISION | {"model_type": "pixtral", "image_size": 32}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
}


def tiny(family="llama", **overrides):
    """Its weights are large enough for attention to be sharp, so that a wrong key shows in the logits."""
    text, outer = WRAPPERS.get(family, (family, None))
    config = AutoConfig.for_model(text, **copy.deepcopy(_COMMON | _FIELDS.get(text, {}) | overrides))
    if outer is None:
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    config = AutoConfig.for_model(family, text_config=config.to_dict(), **copy.deepcopy(outer))
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def tokens(length, batch=1):
    return torch.randint(1, VOCABULARY, (batch, length))


def left_padded(rows, pad=0):
    width = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0), value=pad) for row in rows])
    mask = torch.stack([torch.arange(width) >= width - row.shape[1] for row in rows])
    return ids, mask.long()


def generate(model, ids, mask=None, cache=None, new=6, **options):
    """The whole sequences, and the logits of each step as [batch, steps, vocabulary]."""
    if cache is not None:
        options["past_key_values"] = cache
    mask = torch.ones_like(ids) if mask is None else mask
    out = model.generate(
        ids, attention_mask=mask, max_new_tokens=new, return_dict_in_generate=True, output_logits=True, **options
    )
    return out.sequences, torch.stack(out.logits, 1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
