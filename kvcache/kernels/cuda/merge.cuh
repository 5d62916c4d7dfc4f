// Joins softmaxes over parts of the tokens: a block's warps, and then a head's blocks. The order is fixed.

constexpr bool READS_VALUES = STAGE == WHOLE || STAGE == REFINING;
constexpr int SUM_TILES = READS_VALUES ? VSide::TILES : 1;  // with no values, a tile of zeros carries the norm

struct Norm { float peak, total; };

struct Partial {
  Floats out[QUADS][SUM_TILES][32];  // weighted sums, as rotation.cuh holds them, by lane
  Vector<Norm, 4> norms[QUADS];
};

// One lane's view of N tiles of one quad.
template <int N> struct Sum {
  Norm norm = {LOWEST, 0};
  Floats out[N] = {};

  // Returns the factors of what it had and of what it is given.
  DEV Vector<float, 2> admit(Norm other) {
    const float peak = fmaxf(norm.peak, other.peak), mine = fast_exp2(norm.peak - peak), theirs = fast_exp2(other.peak - peak);
    norm = {peak, fmaf(other.total, theirs, norm.total * mine)};
    return {mine, theirs};
  }

  DEV void add(const Partial& partial, int quad, int first) {
    const Vector<float, 2> factors = admit(partial.norms[quad][lane_c()]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Floats theirs = partial.out[quad][first + i][lane()];
#pragma unroll
      for (int r = 0; r < 4; ++r) out[i][r] = fmaf(theirs[r], factors[1], out[i][r] * factors[0]);
    }
  }

  DEV void write(Partial& partial, int quad, int first) const {
    if (first == 0 && lane_g() == 0) partial.norms[quad][lane_c()] = norm;
#pragma unroll
    for (int i = 0; i < N; ++i) partial.out[quad][first + i][lane()] = out[i];
  }
};

template <bool ROTATED> DEV void write_partial(Partial& partial, const Softmax& softmax) {
  __syncwarp();  // it takes the place of the warp's staged queries
#pragma unroll
  for (int quad = 0; quad < QUADS; ++quad) {
    Sum<SUM_TILES> sum = {{softmax.peak[quad], sum_over_g(softmax.total[quad])}};
#pragma unroll
    for (int i = 0; i < 4 * SUM_TILES; ++i) sum.out[i / 4][i % 4] = softmax.out[quad / 2][i / 4][i % 4][quad % 2];
    if constexpr (ROTATED) {
      const float factor = hadamard(sum.out);
      if constexpr (VSide::SIGNED) flip_signs(sum.out);
#pragma unroll
      for (int i = 0; i < 4 * SUM_TILES; ++i) sum.out[i / 4][i % 4] *= factor;
    }
    sum.write(partial, quad, 0);
  }
}

// Each warp sums every WARPS-th of `count` partials.
DEV void gather(Partial& mine, const Partial* partials, int count) {
  for (int quad = 0; quad < QUADS; ++quad) {
    Sum<SUM_TILES> sum;
#pragma unroll(INVARIANT && SUM_TILES <= 4 ? 4 : 2)
    for (int i = warp(); i < count; i += WARPS) sum.add(partials[i], quad, 0);
    sum.write(mine, quad, 0);
  }
}

// Sums the warps' partials, and hands each tile of each quad to `use`, in one warp.
template <class Scratch, class Use> DEV void join_warps(const Scratch (&scratch)[WARPS], Use use) {
  __syncthreads();
  for (int at = warp(); at < QUADS * SUM_TILES; at += WARPS) {
    Sum<1> sum;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) sum.add(scratch[w].partial, at / SUM_TILES, at % SUM_TILES);
    use(sum, at / SUM_TILES, at % SUM_TILES);
  }
}

// Sums the warps' partials, and adds that to `running` as `gather` would have. So a block that takes every
// WARPS-th split in turn gives the bits that a block for each would.
template <class Scratch> DEV void fold_warps(Partial& running, bool first, Scratch (&scratch)[WARPS]) {
  __syncthreads();
  if (const int quad = warp(); quad < QUADS) {
    Sum<SUM_TILES> split, sum;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) split.add(scratch[w].partial, quad, 0);
    __syncwarp();
    split.write(scratch[0].partial, quad, 0);
    if (!first) sum.add(running, quad, 0);
    __syncwarp();
    sum.add(scratch[0].partial, quad, 0);
    sum.write(running, quad, 0);
  }
  __syncthreads();
}

// Counts arrivals, and is true for the last of `parties`, which then sees what all the others wrote.
DEV bool arrives_last(int* counter, int parties) {
  __threadfence();
  if (atomicAdd(counter, 1) != parties - 1) return false;
  *counter = 0;
  __threadfence();
  return true;
}
