// Pages to tokens in one launch, for any quantized formats: formats/pages.py's `decode`, rounded to Real.
//
// The grid is (pages, strips, K and V), and a block is one warp.

constexpr int WIDEST = 32 * (KSide::TILES > VSide::TILES ? KSide::TILES : VSide::TILES);
using Levels = Vector<u16, 4>[32][WIDEST / 4 + 1];  // by token and channel. The padding spreads rows over the banks.

template <class Reader> DEV void read_levels(Levels& levels, const u8* side, int strip) {
  Reader reader;
  reader.fetch(side, strip);
#pragma unroll 2
  for (int tile = 0; tile < Reader::TILES; ++tile) {
    const Tile pairs = reader.unpack(reader.load(tile), tile, 0);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int m = 4 * lane_g() + i / 8, k = 8 * lane_c() + i % 8, channel = 32 * tile + (Reader::IS_KEY ? k : m);
      levels[Reader::IS_KEY ? m : k][channel / 4][channel % 4] = pairs.pairs[i / 8][i % 4] >> 16 * (i / 4 % 2);
    }
  }
  __syncwarp();
}

// See formats/layout.py. With columns, K's scales and offsets are those of channels, and its columns those of tokens.
template <class Side> DEV float dequantize(float level, const u8* side, int token, int channel) {
  auto half = [&](int at, int index) { return half_to_float(((const u16*)(side + at))[index]); };
  if constexpr (Side::COLUMNS && Side::IS_KEY) {
    const float offset = half(Side::STATISTICS_AT, 32 * Side::TILES + channel);
    return fmaf(level, half(Side::STATISTICS_AT, channel), offset) * half(Side::SCALES_AT, token);
  } else {
    const int index = (Side::SCALES > 1 ? channel / 32 : 0) * PAGE + token;
    const float value = fmaf(level, half(Side::SCALES_AT, index), Side::OFFSETS ? half(Side::OFFSETS_AT, index) : 0);
    return Side::COLUMNS ? value * half(Side::STATISTICS_AT, channel) : value;
  }
}

template <class Side> DEV void unpack_side(Levels& levels, const u8* side, float exponent, Real* rows) {
  constexpr int TILES = Side::TILES;
  read_levels<Side>(levels, side, blockIdx.y);
#pragma unroll 1
  for (int first = 0; first < 32; first += 4) {
    const int row = first + lane_c(), token = 32 * blockIdx.y + row;
    Floats x[TILES];
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      const auto four = levels[row][8 * i + lane_g()];
#pragma unroll
      for (int r = 0; r < 4; ++r)
        x[i][r] = dequantize<Side>(half_to_float(four[r]) * (1 << Side::EXPONENT), side, token, 32 * i + 4 * lane_g() + r);
    }
    const float factor = hadamard(x) * exp2f(exponent);
    if constexpr (Side::SIGNED) flip_signs(x);
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      const auto* statistics = (const Vector<bfloat16, 4>*)(side + Side::STATISTICS_AT) + 8 * i + lane_g();
      Vector<Real, 4> four;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float value = x[i][r] * factor;
        four[r] = Real::of(Side::CONDITIONED ? fmaf(value, statistics[8 * TILES][r].value(), statistics[0][r].value()) : value);
      }
      ((Vector<Real, 4>*)rows)[(((i64)blockIdx.x * PAGE + token) * TILES + i) * 8 + lane_g()] = four;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32) unpack(const u8* __restrict__ pages, Real* __restrict__ k, Real* __restrict__ v) {
  __shared__ Levels levels;
  const u8* page = pages + (i64)blockIdx.x * PAGE_BYTES;
  const float exponent = ((const float*)(page + TRAILER_AT))[blockIdx.z];
  if (blockIdx.z == 0) unpack_side<KPage>(levels, page, exponent, k);
  else unpack_side<VPage>(levels, page + KSide::BYTES, exponent, v);
}
