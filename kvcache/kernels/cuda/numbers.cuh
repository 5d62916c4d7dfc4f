// Lanes, short vectors, and the three dtypes.

constexpr u32 WARP = ~0u;  // as a mask of lanes
DEV int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that this is the same in all lanes, so it keeps what follows in uniform registers.
DEV int warp() { return __shfl_sync(WARP, (int)threadIdx.x / 32, 0); }
DEV int lane_g() { return lane() / 4; }
DEV int lane_c() { return lane() % 4; }
DEV int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }

// Over the 8 lanes that have the same c.
DEV float max_over_g(float x) {
  for (int lanes = 4; lanes < 32; lanes *= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, lanes));
  return x;
}
DEV float sum_over_g(float x) {
  for (int lanes = 4; lanes < 32; lanes *= 2) x += __shfl_xor_sync(WARP, x, lanes);
  return x;
}

// Aligned so that it moves in the widest loads that fit.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T item[N];
  DEV T& operator[](int i) { return item[i]; }
  DEV const T& operator[](int i) const { return item[i]; }
};
template <int N> using Words = Vector<u32, N>;
using Floats = Vector<float, 4>;

template <int N> DEV u16 half_word(const Words<N>& words, int i) { return words[i / 2] >> 16 * (i % 2); }
DEV Floats halves_to_floats(Words<2> halves) {
  Floats wide;
#pragma unroll
  for (int r = 0; r < 4; ++r) wide[r] = half_to_float(half_word(halves, r));
  return wide;
}
DEV u32 pair_of(u32 low, int low_half, u32 high, int high_half) {
  return __byte_perm(low, high, 0x5410 + 0x22 * low_half + 0x2200 * high_half);
}

DEV float bfloat_to_float(u16 bits) { return __uint_as_float((u32)bits << 16); }
// A float is the exact sum of three bf16 parts. This gives the bits of one of them, in the high half.
DEV u32 bfloat_part(float x, int part) {
  for (int i = 0; i < part; ++i) x -= __uint_as_float(__float_as_uint(x) & 0xffff0000u);
  return __float_as_uint(x);
}

struct float16 {
  static constexpr bool WIDE = false;  // whether its range is too wide for an fp16 MMA
  u16 bits;
  DEV float value() const { return half_to_float(bits); }
  // Coding error can carry an output past the range. It stays finite, and NaN stays NaN.
  static DEV float16 of(float x) { return {float_to_half(fabsf(x) > 65504 ? copysignf(65504, x) : x)}; }
};
struct bfloat16 {
  static constexpr bool WIDE = true;
  u16 bits;
  DEV float value() const { return bfloat_to_float(bits); }
  static DEV bfloat16 of(float x) {
    const u32 bits = __float_as_uint(x);
    return {(u16)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  }
};
struct float32 {
  static constexpr bool WIDE = true;
  float x;
  DEV float value() const { return x; }
  static DEV float32 of(float x) { return {x}; }
};
