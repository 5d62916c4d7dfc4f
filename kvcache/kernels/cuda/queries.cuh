// A block serves QUADS x 4 queries of one KV head, and lane (g, c) looks after query c of each quad.
// Scores are K x Q^T, so tokens fill the long side of an MMA. On the short side each query has two
// columns, its high and its low 16-bit part: one rounded column is off by 1e-2 when attention is sharp.

constexpr float LOG2_E = 1.44269504f;

// Queries count through a group's heads, then through the new tokens. With `refine`, a group is padded to whole quads.
struct QueryId {
  int token, member;
  DEV QueryId(const Call& call, int index) : token(index / (int)call.group), member(index % (int)call.group) {
    if constexpr (TOKEN_QUADS > 0) {
      constexpr int PADDED = TOKEN_QUADS ? 4 * TOKEN_QUADS : 1;
      member = index % PADDED, token = member < call.group ? index / PADDED : call.tokens;
    }
  }
};

using RawQueries = Floats[QUADS][KSide::TILES][32];  // as rotation.cuh holds them, by lane
using StagedQueries = Columns[QUADS][KSide::TILES][32];

// A score, in units of log 2, is (the MMA's sum + inner) x the token's scale x factor + offset.
struct Affine { float factor, offset, inner; };

DEV void load_queries(RawQueries& raw, const Call& call, int row, int head, int first) {
  for (int at = warp(); at < QUADS * KSide::TILES; at += WARPS) {
    const int quad = at / KSide::TILES, tile = at % KSide::TILES;
    const QueryId id(call, first + 4 * quad + lane_c());
    Floats q = {};
#pragma unroll
    for (int r = 0; r < 4; ++r)
      if (const int channel = 32 * tile + 4 * lane_g() + r; id.token < call.tokens && channel < KSide::DIM)
        q[r] = call.q.of<Real>(row, head * call.group + id.member, id.token, channel).value();
    raw[quad][tile][lane()] = q;
  }
}

// Keys are stored as rotate((k - mean) / balance), so q . k = rotate(q * balance) . stored + q . mean.
template <int TILES> DEV Affine condition(Floats (&q)[TILES], const u8* statistics) {
  float offset = 0;
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    const Words<2>* mine = (const Words<2>*)statistics + 8 * i + lane_g();
    const Words<2> mean = mine[0], balance = mine[8 * TILES];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      offset = fmaf(q[i][r], bfloat_to_float(half_word(mean, r)), offset);
      q[i][r] *= bfloat_to_float(half_word(balance, r));
    }
  }
  flip_signs(q);
  return {hadamard(q), sum_over_g(offset)};
}

// With columns, a key is unrotate((code x scale + offset) x the token's scale), and each channel has a scale and an offset.
template <int TILES> DEV Affine scale_channels(Floats (&q)[TILES], const u8* statistics) {
  const float factor = hadamard(q);
  float inner = 0;
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    const Words<2>* mine = (const Words<2>*)statistics + 8 * i + lane_g();
    const Floats scales = halves_to_floats(mine[0]), offsets = halves_to_floats(mine[8 * TILES]);
#pragma unroll
    for (int r = 0; r < 4; ++r) inner = fmaf(q[i][r], offsets[r], inner), q[i][r] *= scales[r];
  }
  return {factor, 0, sum_over_g(inner)};
}

// Writes a quad's columns, divided by the power of two that it returns so that they fit fp16.
// That follows their largest, or `largest` if it is more.
template <bool WIDE, int TILES> DEV float write_columns(Columns (&staged)[TILES][32], const Floats (&q)[TILES], float largest) {
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) largest = fmaxf(largest, fabsf(q[i / 4][i % 4]));
  const u32 exponent = (__float_as_uint(max_over_g(largest)) >> 23) - 14;
  const float inverse = __uint_as_float((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    // Lanes g and g ^ 1 hold the two halves of the same pairs. The even one writes the high column.
    Words<4> mine;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float x = q[i][r] * inverse;
      mine[r] = WIDE ? pair_of(bfloat_part(x, 0), 1, bfloat_part(x, 1), 1) : half2_of(x, x - half_to_float(float_to_half(x)));
      mine[r] = __byte_perm(mine[r], __shfl_xor_sync(WARP, mine[r], 4), lane_g() % 2 ? 0x3276 : 0x5410);
    }
    staged[i][4 * (2 * lane_c() + lane_g() % 2) + lane_g() / 2] = mine;
  }
  return __uint_as_float(exponent << 23);
}

// The queries as the keys of one page expect them. `side` is that page's K, if it is quantized.
template <class K> DEV void stage(StagedQueries& staged, Affine (&affine)[QUADS], const RawQueries& raw, const u8* side, float scale) {
  __syncwarp();
#pragma unroll
  for (int quad = 0; quad < QUADS; ++quad) {
    Floats q[K::TILES];
#pragma unroll
    for (int i = 0; i < K::TILES; ++i) q[i] = raw[quad][i][lane()];
    Affine found = {1, 0};
    if constexpr (K::COLUMNS) found = scale_channels(q, side + K::STATISTICS_AT);
    else if constexpr (K::QUANTIZED) found = condition(q, side + K::STATISTICS_AT);
    const float unit = write_columns<K::WIDE>(staged[quad], q, fmaxf(fabsf(found.inner) * 1e-12f, 1e-30f));
    affine[quad] = {found.factor * unit * (scale * LOG2_E), found.offset * (scale * LOG2_E), __fdividef(found.inner, unit)};
  }
  __syncwarp();
}
