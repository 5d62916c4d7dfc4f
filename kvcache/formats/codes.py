"""Values to codes and scales, and back."""

import torch
from torch import Tensor

from kvcache.errors import InputError
from kvcache.formats import balancing
from kvcache.formats.layout import PAGE
from kvcache.formats.rules import RULES, Coded, levels_of
from kvcache.formats.table import BLOCK, Format


def plain_dtype(fmt: Format) -> torch.dtype:
    return getattr(torch, fmt.rule)


def quantize(fmt: Format, x: Tensor) -> Coded:
    """float32 [pages, rows, width] to uint8 codes of that shape, and the rest as [pages, rows, blocks]."""
    columns = balancing.column_scales(x) if fmt.columns else None
    x = x if columns is None else x / columns
    coded = RULES[fmt.rule](x.unflatten(-1, (-1, BLOCK if fmt.blockwise else x.shape[-1])), fmt)
    offsets, starts = (None if field is None else field.flatten(-2) for field in (coded.offsets, coded.starts))
    return Coded(coded.codes.to(torch.uint8).flatten(-2), coded.scales.flatten(-2), offsets, starts, columns)


def dequantize(fmt: Format, coded: Coded) -> Tensor:
    values = levels_of(fmt, coded.codes, coded.starts)
    blocks = values.unflatten(-1, (coded.scales.shape[-1], -1)).mul_(coded.scales.unsqueeze(-1))
    if coded.offsets is not None:
        blocks.add_(coded.offsets.unsqueeze(-1))
    return values if coded.columns is None else values.mul_(coded.columns)


def round_trip(fmt: Format, x: Tensor) -> Tensor:
    if not fmt.quantized or not x.numel():
        return x.to(x.dtype if fmt.quantized else plain_dtype(fmt)).to(x.dtype)
    if fmt.blockwise and x.shape[-1] % BLOCK:
        raise InputError(f"{fmt.name} codes blocks of {BLOCK} values, but the last axis has {x.shape[-1]}. Pad it.")
    rows, restored = x.detach().float().reshape(-1, x.shape[-1]), []
    for page in rows.split(PAGE if fmt.columns else len(rows)):
        coded = quantize(fmt, page[None])
        offsets = None if coded.offsets is None else coded.offsets.half()
        restored.append(dequantize(fmt, coded._replace(scales=coded.scales.half(), offsets=offsets))[0])
    return torch.cat(restored).view(x.shape).to(x.dtype)
