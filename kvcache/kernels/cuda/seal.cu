// Tokens to pages in one launch, for the Gaussian row formats: formats/pages.py's `encode`, step for step.
//
// The grid is (pages, K and V). A block takes a strip at a time, with four tokens to a warp, as rotation.cuh has them.
// codec.py supplies the sides, KGrid and VGrid (see formats/gains.py), and the constants of the torch encoder.

constexpr int WARPS = 8, WIDEST = 32 * (KSide::TILES > VSide::TILES ? KSide::TILES : VSide::TILES);

struct Shared {
  float mean[WIDEST], balance[WIDEST], scales[PAGE];
  union {
    float sizes[2][WIDEST];  // of each channel's keys and queries
    Vector<u8, 4> codes[32][WIDEST / 4 + 1];
  };
};

DEV void condition(Shared& shared, const Real* k, const bfloat16* energy, const bool* real, bfloat16* statistics) {
  constexpr int WIDTH = 32 * KSide::TILES;
  for (int channel = threadIdx.x; channel < WIDTH; channel += 32 * WARPS) {
    float count = 0, sum = 0, queries = 0, squares = 0;
#pragma unroll 16
    for (int token = 0; token < PAGE; ++token) {
      const float x = k[token * WIDTH + channel].value(), weight = energy[token * WIDTH + channel].value();
      count += real[token], sum += real[token] ? x : 0, queries += real[token] ? weight : 0;
    }
    count = fmaxf(count, 1);
    const float mean = shared.mean[channel] = (statistics[channel] = bfloat16::of(sum / count)).value();
#pragma unroll 16
    for (int token = 0; token < PAGE; ++token) {
      const float x = k[token * WIDTH + channel].value() - mean;
      squares += real[token] ? x * x : 0;
    }
    shared.sizes[0][channel] = sqrtf(squares / count), shared.sizes[1][channel] = sqrtf(queries / count);
  }
  __syncthreads();
  for (int channel = threadIdx.x; channel < WIDTH; channel += 32 * WARPS) {
    auto floored = [&](const float* sizes, float share) {
      float sum = 0;
      for (int other = 0; other < WIDTH; ++other) sum += sizes[other];
      return fmaxf(sizes[channel], sum / WIDTH * share + LEAST_SIZE);
    };
    const float ratio = floored(shared.sizes[0], KEY_FLOOR) / floored(shared.sizes[1], QUERY_FLOOR);
    shared.balance[channel] = (statistics[WIDTH + channel] = bfloat16::of(sqrtf(ratio))).value();
  }
  __syncthreads();
}

struct Tables {
  const u8* codes;
  const u16* levels;
};

// Codes the row that the lanes with this c hold, and gives its scale.
template <class Grid, int TILES> DEV float code(const Floats (&x)[TILES], Tables tables, Vector<u8, 4>* codes) {
  float square = 0;
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) square = fmaf(x[i / 4][i % 4], x[i / 4][i % 4], square);
  const float norm = sqrtf(sum_over_g(square)), stretch = sqrtf(32 * TILES) * Grid::DENSITY / fmaxf(norm, LEAST_NORM);
  auto cell_of = [&](float value) { return (int)fminf(fmaxf(fmaf(value, stretch, Grid::CELLS / 2), 0), Grid::CELLS - 1); };

  float squares[Grid::GAINS] = {}, overlaps[Grid::GAINS] = {};
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) {
    const int cell = cell_of(x[i / 4][i % 4]);
    const auto levels = ((const Words<Grid::PITCH / 2>*)tables.levels)[cell];
#pragma unroll
    for (int gain = 0; gain < Grid::GAINS; ++gain) {
      const float level = half_to_float(half_word(levels, gain)), middle = cell + (1 - Grid::CELLS) / 2.f;
      squares[gain] = fmaf(level, level, squares[gain]), overlaps[gain] = fmaf(level, middle, overlaps[gain]);
    }
  }
  int best = 0;
  float best_fit = 0, overlap = 0;
#pragma unroll
  for (int gain = 0; gain < Grid::GAINS; ++gain)
    if (const float fit = sum_over_g(overlaps[gain]) / sqrtf(sum_over_g(squares[gain])); fit > best_fit) best = gain, best_fit = fit;
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    Vector<u8, 4> four;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int place = cell_of(x[i][r]) * Grid::PITCH + best;
      four[r] = tables.codes[place], overlap = fmaf(half_to_float(tables.levels[place]), x[i][r], overlap);
    }
    codes[8 * i + lane_g()] = four;
  }
  overlap = sum_over_g(overlap);
  return overlap == 0 ? 0 : norm * (norm / overlap);
}

// The inverse of Plane::load and Plane::insert, for the bits of each code from `below` on.
template <class Side, int BITS> DEV void pack(const Shared& shared, int below, u8* side, int strip) {
  if constexpr (BITS > 0)
    for (int tile = warp(); tile < Side::TILES; tile += WARPS) {
      Words<BITS> words = {};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int r = i / 8, m = 4 * lane_g() + r, k = 8 * lane_c() + i % 8, channel = 32 * tile + (Side::IS_KEY ? k : m);
        const u32 field = shared.codes[Side::IS_KEY ? m : k][channel / 4][i / (Side::IS_KEY ? 1 : 8) % 4] >> below & (1 << BITS) - 1;
        words[r / (4 / BITS)] |= field << (Plane<BITS>::position(r, i % 4) + 16 * (i / 4 % 2));
      }
      ((Words<BITS>*)(side + STRIPS * Side::TILES * 128 * below))[(strip * Side::TILES + tile) * 32 + lane()] = words;
    }
}

// Gives the side's exponent.
template <class Side, class Grid> DEV int seal_side(Shared& shared, const Real* rows, const bool* real, Tables tables, u8* side) {
  for (int strip = 0; strip < STRIPS; ++strip) {
    const int token = 32 * strip + 4 * warp() + lane_c();
    Floats x[Side::TILES];
#pragma unroll
    for (int i = 0; i < Side::TILES; ++i) {
      const auto four = ((const Vector<Real, 4>*)rows)[(token * Side::TILES + i) * 8 + lane_g()];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int channel = 32 * i + 4 * lane_g() + r;
        const float value = Side::CONDITIONED ? (four[r].value() - shared.mean[channel]) / shared.balance[channel] : four[r].value();
        x[i][r] = real[token] ? value : 0;
      }
    }
    flip_signs(x);
    const float factor = hadamard(x);
#pragma unroll
    for (int i = 0; i < 4 * Side::TILES; ++i) x[i / 4][i % 4] *= factor;
    const float scale = code<Grid>(x, tables, shared.codes[token % 32]);
    if (lane_g() == 0) shared.scales[token] = scale;
    __syncthreads();
    pack<Side, Side::LOW>(shared, 0, side, strip);
    pack<Side, Side::HIGH>(shared, Side::LOW, side, strip);
    __syncthreads();
  }
  float largest = 0;
  for (int token = lane_g(); token < PAGE; token += 8) largest = fmaxf(largest, shared.scales[token]);
  const int exponent = max((int)(__float_as_uint(max_over_g(largest)) >> 23) - 126 - SCALE_EXPONENT, LEAST_EXPONENT);
  const float inverse = __uint_as_float((127 - exponent) << 23);
  if (threadIdx.x < PAGE) ((u16*)(side + Side::SCALES_AT))[threadIdx.x] = float_to_half(shared.scales[threadIdx.x] * inverse);
  return exponent;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) seal(
    const Real* k, const Real* v, const bfloat16* energy, const bool* real,
    const u8* k_codes, const u16* k_levels, const u8* v_codes, const u16* v_levels, u8* pages) {
  __shared__ Shared shared;
  const i64 first = (i64)blockIdx.x * PAGE;
  u8* page = pages + (i64)blockIdx.x * PAGE_BYTES;
  float* trailer = (float*)(page + TRAILER_AT);
  real += first, k += first * 32 * KSide::TILES, v += first * 32 * VSide::TILES;
  if (blockIdx.y == 0) {
    condition(shared, k, energy + first * 32 * KSide::TILES, real, (bfloat16*)(page + KSide::STATISTICS_AT));
    const int exponent = seal_side<KSide, KGrid>(shared, k, real, {k_codes, k_levels}, page);
    if (threadIdx.x == 0) trailer[0] = exponent;
  } else {
    const int exponent = seal_side<VSide, VGrid>(shared, v, real, {v_codes, v_levels}, page + KSide::BYTES);
    if (threadIdx.x < (PAGE_BYTES - TRAILER_AT) / 4 - 1) trailer[1 + threadIdx.x] = threadIdx.x ? 0 : exponent;
  }
}
