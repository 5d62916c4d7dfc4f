"""Tokens to sealed pages, and back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvcache.formats import codes, conditioning, planes
from kvcache.formats.layout import PAGE, TRAILER, PageLayout, Side
from kvcache.formats.rules import Coded

# Each side of a page is stored divided by a power of two, so that fp16 serves values of any size.
SCALE_EXPONENT = 14  # the largest scale lies just under 2^14: far from subnormals, even times a small weight
LEAST_EXPONENT = -60
_HALF_MAX = torch.finfo(torch.float16).max


def _exponent(x: Tensor) -> Tensor:
    """For each page, the least whole e with |x| < 2^e."""
    return torch.linalg.vector_norm(x, float("inf"), (1, 2), keepdim=True).log2_().floor_().add_(1)


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().flatten(1).view(torch.uint8)


def _encode_side(side: Side, x: Tensor, energy: Tensor | None, real: Tensor) -> tuple[list[Tensor], Tensor]:
    x = torch.where(real, x, 0).float()
    if not side.format.quantized:
        exponent = x.new_zeros(len(x), 1, 1)
        if side.format.rule == "float16":
            exponent = _exponent(x / _HALF_MAX).clamp_min_(0)
            x.div_(exponent.exp2())
        return [_bytes(x.to(codes.plain_dtype(side.format)))], exponent
    extra = []
    if energy is not None:
        x, statistics = conditioning.condition(x, torch.where(real, energy, 0), real)
        extra.append(_bytes(statistics))
    if side.format.columns:
        x = torch.where(real, x, x[:, -1:])  # zeros would widen the range of a channel that has a bias
    x = x @ conditioning.rotation(side.width, x.device, side.signed)
    coded = codes.quantize(side.format, x.mT if side.transposed else x)
    sizes = coded.scales if coded.offsets is None else torch.cat([coded.scales, coded.offsets], 2)
    exponent = (_exponent(sizes) - SCALE_EXPONENT).clamp_min_(LEAST_EXPONENT)
    fields = [_bytes(x) for x in ((sizes / exponent.exp2()).half().mT, coded.starts, coded.columns) if x is not None]
    if side.transposed:  # what tokens have comes first
        return [*planes.pack(side, coded.codes.mT.contiguous()), *reversed(fields)], exponent
    return [*planes.pack(side, coded.codes), *fields, *extra], exponent


def _coded(side: Side, data: Tensor, exponent: Tensor) -> Coded:
    fmt, coded, rows = side.format, planes.unpack(side, data), PAGE
    sizes, columns = data[:, side.scales_at : side.starts_at], data[:, side.statistics_at :]
    if side.transposed:
        coded, sizes, columns, rows = coded.mT, columns, sizes, side.width
    sizes = sizes.view(torch.float16).unflatten(1, (-1, rows)).mT * exponent.exp2()
    return Coded(
        coded,
        scales=sizes[..., : side.scales_per_row],
        offsets=sizes[..., side.scales_per_row :] if fmt.offset else None,
        starts=data[:, side.starts_at : side.statistics_at, None] if fmt.start_bits else None,
        columns=columns.view(torch.float16)[:, None] if fmt.columns else None,
    )


def _decode_side(side: Side, data: Tensor, exponent: Tensor) -> Tensor:
    if not side.format.quantized:
        return data.view(codes.plain_dtype(side.format)).unflatten(1, (PAGE, -1)) * exponent.exp2()
    x = codes.dequantize(side.format, _coded(side, data, exponent))
    x = (x.mT if side.transposed else x) @ conditioning.rotation(side.width, x.device, side.signed).T
    if side.conditioned:
        return conditioning.restore(x, data[:, side.statistics_at :].view(torch.bfloat16).unflatten(1, (2, -1)))
    return x


def encode(layout: PageLayout, k: Tensor, v: Tensor, energy: Tensor | None, real: Tensor) -> Tensor:
    """[pages, PAGE, width] to uint8 [pages, page bytes].

    `energy` holds the squared queries if K is conditioned. `real` is [pages, PAGE, 1], and false on
    tokens that are never read from the page: they take no part in its statistics.
    """
    k_parts, k_exponent = _encode_side(layout.k, k, energy, real)
    v_parts, v_exponent = _encode_side(layout.v, v, None, real)
    exponents = _bytes(torch.cat([k_exponent, v_exponent], 1))
    return torch.cat([*k_parts, *v_parts, pad(exponents, (0, TRAILER - exponents.shape[1]))], 1)


def decode(layout: PageLayout, data: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [pages, page bytes] to K and V as float32 [pages, PAGE, width]."""
    k, v, trailer = data.split([layout.k.nbytes, layout.v.nbytes, TRAILER], 1)
    exponents = trailer.view(torch.float32)[..., None, None]
    return _decode_side(layout.k, k, exponents[:, 0]), _decode_side(layout.v, v, exponents[:, 1])


class Codec:
    """How a route seals pages, and unpacks them for a prefill. This one has torch alone."""

    def encode(self, layout: PageLayout, k: Tensor, v: Tensor, energy: Tensor | None, real: Tensor) -> Tensor:
        return encode(layout, k, v, energy, real)

    def unpack(self, layout: PageLayout, data: Tensor) -> tuple[Tensor, Tensor]:
        """As `decode`, but it may round to the cache's dtype."""
        return decode(layout, data)
