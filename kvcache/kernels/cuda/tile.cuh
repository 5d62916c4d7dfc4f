// A 32 x 32 tile [m, k] times 8 columns, on tensor cores. formats/planes.py describes the tile.

#if __CUDA_ARCH__ < 800  // Turing has half the fp16 MMA, and none for bf16
DEV u32 half2_of(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }

DEV void mma_f16(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  mma_f16_k8(top, bottom, a0, a1, b0);
  mma_f16_k8(top, bottom, a2, a3, b1);
}

__device__ __noinline__ Floats mma_bf16_k8(Floats sums, u32 a0, u32 a1, u32 b) {
  for (int c = 0; c < 4; ++c) {
    const u32 rows[2] = {__shfl_sync(WARP, a0, 4 * lane_g() + c), __shfl_sync(WARP, a1, 4 * lane_g() + c)};
    const u32 columns[2] = {__shfl_sync(WARP, b, 8 * lane_c() + c), __shfl_sync(WARP, b, 8 * lane_c() + 4 + c)};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i / 2] += bfloat_to_float(rows[i / 4] >> 16 * (i % 2)) * bfloat_to_float(columns[i / 2 % 2] >> 16 * (i % 2));
  }
  return sums;
}

DEV void mma_bf16(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const Floats sums = mma_bf16_k8(mma_bf16_k8({top[0], top[1], bottom[0], bottom[1]}, a0, a1, b0), a2, a3, b1);
  top[0] = sums[0], top[1] = sums[1], bottom[0] = sums[2], bottom[1] = sums[3];
}
#endif

// Pair j of a lane is k = 8c + j and 8c + 4 + j.
struct Tile { u32 pairs[4][4]; };  // [r][j], for m = 4g + r
using Columns = Words<4>;          // [j], for column g
using Product = float[4][2];       // [r][e], for m = 4g + r and column 2c + e

template <bool WIDE> DEV void multiply(Product& sum, const Tile& tile, const Columns& b) {
  const auto& a = tile.pairs;
#pragma unroll
  for (int j = 0; j < 4; j += 2)
#pragma unroll
    for (int r = 0; r < 4; r += 2)
      if constexpr (WIDE) mma_bf16(sum[r], sum[r + 1], a[r][j], a[r + 1][j], a[r][j + 1], a[r + 1][j + 1], b[j], b[j + 1]);
      else mma_f16(sum[r], sum[r + 1], a[r][j], a[r + 1][j], a[r][j + 1], a[r + 1][j + 1], b[j], b[j + 1]);
}

// The sum of all that columns 2c and 2c + 1 hold.
DEV float sum_of_columns(const Columns& b) {
  constexpr u32 ONES = 0x3c003c00;
  float top[2] = {}, bottom[2] = {};
#pragma unroll
  for (int j = 0; j < 4; j += 2) mma_f16(top, bottom, ONES, ONES, ONES, ONES, b[j], b[j + 1]);
  return top[0] + top[1];
}
