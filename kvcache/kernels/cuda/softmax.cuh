// One warp's online softmax over strips.

constexpr float LOWEST = -1e30f;  // a peak before any token: finite, so that differences of peaks are not NaN
constexpr int OCTETS = (QUADS + 1) / 2;  // weights need no low part, so two quads share the 8 columns

struct Range {
  int from, to;
  DEV bool has(int token) const { return token >= from && token < to; }
};

// A page's sides are multiplied by these powers of two. V's is added to the scores, so that the peak
// follows the size of a token's contribution, and weight x scale stays within fp16 for any size of V.
struct PageGain {
  float k, v_exponent, v_inverse;
};

struct Softmax {
  float peak[QUADS], total[QUADS] = {};  // `total` is this lane's share
  Product out[OCTETS][VSide::TILES] = {};
  Floats weights[QUADS];  // of tokens 4g to 4g + 3 of the strip in hand: scores, then their exponentials

  DEV Softmax() {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) peak[quad] = LOWEST;
  }

  template <class K> DEV void score(K& keys, const StagedQueries& staged, const Affine (&affine)[QUADS]) {
    constexpr int SHARING = K::TILES / K::SCALES;
#pragma unroll
    for (int block = 0; block < K::SCALES; ++block) {
      Product sums[QUADS] = {};
      float shifts[QUADS] = {};  // what an offset of 1 adds
#pragma unroll
      for (int i = block * SHARING; i < (block + 1) * SHARING; ++i) {
        const auto stored = keys.load(i);
#pragma unroll
        for (int part = 0; part < K::PARTS; ++part) {
          const Tile tile = keys.unpack(stored, i, part);
#pragma unroll
          for (int quad = 0; quad < QUADS; ++quad) {
            const Columns queries = staged[quad][i][lane()];
            multiply<K::WIDE>(sums[quad], tile, queries);
            if constexpr (K::OFFSETS) shifts[quad] += sum_of_columns(queries);
          }
        }
      }
      const Floats scales = keys.scales(block);
#pragma unroll
      for (int i = 0; i < 4 * QUADS; ++i) {
        float sum = sums[i / 4][i % 4][0] + sums[i / 4][i % 4][1], &score = weights[i / 4][i % 4];
        if constexpr (K::COLUMNS) sum += affine[i / 4].inner;
        score = block ? fmaf(sum, scales[i % 4], score) : sum * scales[i % 4];  // fused by hand, so that all variants round alike
        if constexpr (K::OFFSETS) score = fmaf(shifts[i / 4], keys.offsets(block)[i % 4], score);
      }
    }
  }

  // What `score` found, in units of log 2.
  DEV Floats logits(int quad, Affine affine, PageGain gain, float softcap) const {
    Floats x;
#pragma unroll
    for (int r = 0; r < 4; ++r) x[r] = fmaf(weights[quad][r], affine.factor * gain.k, affine.offset);
    if (softcap)
#pragma unroll
      for (int r = 0; r < 4; ++r) x[r] = capped(x[r], softcap * LOG2_E);
    return x;
  }

  // Bit 4 x quad + r of `skipped` leaves out a token that is seen.
  DEV void weigh(const Affine (&affine)[QUADS], PageGain gain, float softcap, int first, const Range (&seen)[QUADS], u32 skipped = 0) {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      Floats& x = weights[quad] = logits(quad, affine[quad], gain, softcap);
      float top = peak[quad];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        x[r] = seen[quad].has(first + 4 * lane_g() + r) && !(skipped >> (4 * quad + r) & 1) ? x[r] + gain.v_exponent : 2 * LOWEST;
        top = fmaxf(top, x[r]);
      }
      if (__any_sync(WARP, top > peak[quad])) raise_peak(quad, max_over_g(top));
#pragma unroll
      for (int r = 0; r < 4; ++r) total[quad] = fmaf(x[r] = fast_exp2(x[r] - peak[quad]), gain.v_inverse, total[quad]);
    }
  }

  // Calls `arrived` after its first use of the values.
  template <class V, class Then> DEV void accumulate(V& values, Then arrived) {
    constexpr int SHARING = V::TILES / V::SCALES, WEIGHT_PARTS = V::WIDE ? 2 : 1;
#pragma unroll
    for (int block = 0; block < V::SCALES; ++block) {
      Columns columns[OCTETS][WEIGHT_PARTS];
      const Floats scales = values.scales(block);
#pragma unroll
      for (int i = 0; i < OCTETS * WEIGHT_PARTS; ++i)
        columns[i / WEIGHT_PARTS][i % WEIGHT_PARTS] = as_columns<V::WIDE>(i / WEIGHT_PARTS, scales, i % WEIGHT_PARTS);
      float shifts[QUADS] = {};  // the weighted sum of the offsets
      if constexpr (V::OFFSETS) sum_weighted(shifts, values.offsets(block));
      if (block == 0) arrived();
#pragma unroll
      for (int i = block * SHARING; i < (block + 1) * SHARING; ++i) {
        const auto stored = values.load(i);
        Product unscaled[OCTETS] = {};  // columns differ from page to page, so they go on each strip's sums
#pragma unroll
        for (int part = 0; part < V::PARTS; ++part) {
          const Tile tile = values.unpack(stored, i, part);
#pragma unroll
          for (int n = 0; n < OCTETS * WEIGHT_PARTS; ++n)
            multiply<V::WIDE>(V::COLUMNS ? unscaled[n] : out[n / WEIGHT_PARTS][i], tile, columns[n / WEIGHT_PARTS][n % WEIGHT_PARTS]);
        }
#pragma unroll
        for (int n = 0; n < 4 * QUADS; ++n) {
          const int quad = n / 4, r = n % 4;
          float& sum = out[quad / 2][i][r][quad % 2];
          if constexpr (V::COLUMNS) sum = fmaf(unscaled[quad / 2][r][quad % 2] + shifts[quad], values.columns(i)[r], sum);
          else if constexpr (V::OFFSETS) sum += shifts[quad];
        }
      }
    }
  }

  // Adds one token, whose value is `factor` x `value`, to a quad. The lanes of a query all give the same score.
  DEV void include(int quad, float score, float softcap, PageGain gain, const Floats (&value)[VSide::TILES], float factor) {
    const float x = (softcap ? capped(score, softcap * LOG2_E) : score) + gain.v_exponent;
    if (x > peak[quad]) raise_peak(quad, x);
    const float weight = fast_exp2(x - peak[quad]);
    if (lane_g() == 0) total[quad] = fmaf(weight, gain.v_inverse, total[quad]);
#pragma unroll
    for (int i = 0; i < 4 * VSide::TILES; ++i) {
      float& sum = out[quad / 2][i / 4][i % 4][quad % 2];
      sum = fmaf(weight * factor, value[i / 4][i % 4], sum);
    }
  }

 private:
  static DEV float capped(float x, float limit) {
    return limit - __fdividef(2 * limit, fast_exp2(__fdividef(2 * LOG2_E * x, limit)) + 1);
  }

  DEV void sum_weighted(float (&sums)[QUADS], const Floats& x) const {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
#pragma unroll
      for (int r = 0; r < 4; ++r) sums[quad] = fmaf(weights[quad][r], x[r], sums[quad]);
      sums[quad] = sum_over_g(sums[quad]);
    }
  }

  DEV void raise_peak(int quad, float top) {
    const float shrink = fast_exp2(peak[quad] - top);
    peak[quad] = top, total[quad] *= shrink;
#pragma unroll
    for (int i = 0; i < 4 * VSide::TILES; ++i) out[quad / 2][i / 4][i % 4][quad % 2] *= shrink;
  }

  // Transposing tokens 4g + r gives each lane tokens 8c + r and 8c + 4 + r: pair r of its column.
  template <bool WIDE> DEV Columns as_columns(int octet, const Floats& scales, int part) const {
    Columns columns;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float even = weights[2 * octet][r] * scales[r];
      const float odd = 2 * octet + 1 < QUADS ? weights[(2 * octet + 1) % QUADS][r] * scales[r] : 0;
      columns[r] = transpose8x8(WIDE ? pair_of(bfloat_part(even, part), 1, bfloat_part(odd, part), 1) : half2_of(even, odd));
    }
    return columns;
  }
};
