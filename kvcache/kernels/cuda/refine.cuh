// The three launches of a step with `refine`. kernels/refine.py has the rule, and its constants are in `rule`.
//
// A new token's queries fill TOKEN_QUADS whole quads of one block, so that a warp can pick for it by itself.
// Rows are fetched by the warp that picks them, so the link is busy while other warps unpack their pages.

constexpr int BLOCK_TOKENS = QUADS / (TOKEN_QUADS ? TOKEN_QUADS : 1);

struct Survey {
  float floors[rule::MOST_MEMBERS], coded[rule::MOST_MEMBERS];  // floors are in units of log 2
  int counts[rule::LEVELS];
};
static_assert(sizeof(Survey) == 4 * rule::SURVEY_WORDS && rule::LEVELS == 32);

DEV void tally(const Call& call, int field, u32 amount) { atomicAdd(call.ledger + field, (unsigned long long)amount); }

DEV Survey& survey_of(const Job& job, int token) {
  Survey* all = (Survey*)(job.call.ledger + rule::TALLY_LONGS);
  return all[(job.row * job.call.kv_heads + job.head) * rule::DECODE_TOKENS + token];
}

DEV int body_rows(const Job& job, int token) {
  return max(job.body_end(job.length + token) - job.window_start(job.length + token), 0);
}

// Ends the first launch, for one query. All the lanes of that query call it.
DEV void open_survey(const Job& job, QueryId id, float lse) {
  Survey& survey = survey_of(job, id.token);
  const float floor = lse + log2f(rule::FLOOR / (job.call.refine * max(body_rows(job, id.token), 1)));
  if (lane_g() == 0) survey.floors[id.member] = floor, survey.coded[id.member] = 0;
  for (int level = lane_g(); level < rule::LEVELS && id.member == 0; level += 8) survey.counts[level] = 0;
}

// Ends the last launch, for one query. One lane calls it.
DEV void close_survey(const Job& job, QueryId id, float lse) {
  const Survey& survey = survey_of(job, id.token);
  const int rows = body_rows(job, id.token);
  if (!rows || job.refused()) return;
  const float coded = survey.coded[id.member] * fast_exp2(survey.floors[id.member] - lse);
  tally(job.call, rule::EXACT_MASS, fminf(fmaxf(1 - coded, 0), 1) * rule::MASS_UNIT);
  tally(job.call, rule::QUERIES, 1);
  if (id.member == 0) tally(job.call, rule::OFFERED, rows);
}

// One token's K and V on their way from the host. The warp asks for adjacent bytes, which the link needs.
template <class T> struct ExactRow {
  static constexpr int TILES = KSide::TILES + VSide::TILES, LOADS = (TILES + 3) / 4, BYTES = 32 * TILES * sizeof(T);
  using Piece = Words<sizeof(T)>;  // four channels
  Piece pieces[LOADS];

  DEV void fetch(const u8* row) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (32 * i + lane() < 8 * TILES) pieces[i] = ((const Piece*)row)[32 * i + lane()];
  }

  // As rotation.cuh holds it. V's tiles follow K's.
  DEV Floats tile(int i) const {
    Piece piece;
#pragma unroll
    for (int word = 0; word < sizeof(T); ++word) piece[word] = __shfl_sync(WARP, pieces[i / 4][word], 8 * (i % 4) + lane_g());
    Floats x;
#pragma unroll
    for (int r = 0; r < 4; ++r)
      if constexpr (sizeof(T) == 4) x[r] = __uint_as_float(piece[r]);
      else x[r] = T{half_word(piece, r)}.value();
    return x;
  }
};

// One warp's part in the second and the last launch. `picks` has bit 4 x quad + r for token 4g + r of a strip.
struct Picker {
  const Job& job;
  float floors[QUADS], coded[QUADS] = {};
  int lowest[BLOCK_TOKENS], read = 0;  // the lowest level that is picked

  DEV Picker(const Job& job) : job(job) {
    if constexpr (STAGE == COUNTING || STAGE == REFINING) {
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) {
        const QueryId id = job.query(quad);
        floors[quad] = id.token < job.call.tokens ? survey_of(job, id.token).floors[id.member] : -LOWEST;
      }
#pragma unroll
      for (int slot = 0; slot < BLOCK_TOKENS * (STAGE == REFINING); ++slot) lowest[slot] = lowest_level(token(slot));
    }
  }

  DEV void count(const Softmax& softmax, const Affine (&affine)[QUADS], PageGain gain, int first, const Range (&seen)[QUADS]) const {
#pragma unroll
    for (int slot = 0; slot < BLOCK_TOKENS; ++slot) {
      Floats x = levels(slot, softmax, affine, gain, first, seen);
      if (!__any_sync(WARP, fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])) >= 0)) continue;
      float mine = -1;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        for (int lanes = 1; lanes < 4; lanes *= 2) x[r] = fmaxf(x[r], __shfl_xor_sync(WARP, x[r], lanes));
        if (r == lane_c()) mine = x[r];
      }
      if (mine >= 0) atomicAdd(survey_of(job, token(slot)).counts + (int)fminf(mine, rule::LEVELS - 1), 1);
    }
  }

  DEV u32 pick(const Softmax& softmax, const Affine (&affine)[QUADS], PageGain gain, int first, const Range (&seen)[QUADS]) {
    constexpr u32 TOKEN_BITS = 0x1111 >> 4 * (4 - TOKEN_QUADS);
    u32 picks = 0;
#pragma unroll
    for (int slot = 0; slot < BLOCK_TOKENS; ++slot) {
      const Floats x = levels(slot, softmax, affine, gain, first, seen);
#pragma unroll
      for (int r = 0; r < 4; ++r)
        if (fminf(x[r], rule::LEVELS - 1) >= lowest[slot]) picks |= TOKEN_BITS << (4 * TOKEN_QUADS * slot + r);
    }
    for (int lanes = 1; lanes < 4; lanes *= 2) picks |= __shfl_xor_sync(WARP, picks, lanes);
    read += __popc(picks);
    return picks;
  }

  // After the strip's other tokens have been added to the softmax. `locate()` gives the address of its exact rows.
  template <class Locate> DEV void refine(Softmax& softmax, const RawQueries& raw, PageGain gain, u32 picks, Locate locate) {
    using Row = ExactRow<Real>;
    constexpr int IN_FLIGHT = sizeof(Row) > 64 ? 1 : 64 / sizeof(Row);
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const Floats& w = softmax.weights[quad];
      const float unit = fast_exp2(fminf(softmax.peak[quad] - gain.v_exponent - floors[quad], 100));
      coded[quad] = fmaf(w[0] + w[1] + w[2] + w[3], unit, coded[quad]);
    }
    u32 unasked = __ballot_sync(WARP, picks >> lane_c() & 0x1111);
    if (!unasked) return;
    const u8* strip = locate();
    for (u32 unused = unasked; unused;) {
      Row rows[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i, unasked &= unasked - 1)
        if (unasked) rows[i].fetch(strip + (__ffs(unasked) - 1) * Row::BYTES);
#pragma unroll 1
      for (; unused != unasked; unused &= unused - 1) {
        const int key = __ffs(unused) - 1;
        add(softmax, raw, gain, rows[0], __shfl_sync(WARP, picks, key) >> key % 4);
#pragma unroll
        for (int i = 1; i < IN_FLIGHT; ++i) rows[i - 1] = rows[i];
      }
    }
  }

  // Float atomics add in any order, which reaches the log's figures and never the output.
  DEV void report() const {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const QueryId id = job.query(quad);
      const float mass = sum_over_g(coded[quad]);
      if (id.token < job.call.tokens && lane_g() == 0) atomicAdd(survey_of(job, id.token).coded + id.member, mass);
    }
    int rows = read;
    for (int lanes = 4; lanes < 32; lanes *= 2) rows += __shfl_xor_sync(WARP, rows, lanes);
    if (rows && lane() == 0) tally(job.call, rule::READ, rows * BLOCK_TOKENS / QUADS);
  }

 private:
  DEV int token(int slot) const { return job.first_query / (4 * QUADS) * BLOCK_TOKENS + slot; }

  DEV int lowest_level(int token) const {
    int above = token < job.call.tokens ? survey_of(job, token).counts[lane()] : 0;
    for (int gap = 1; gap < 32; gap *= 2) {
      const int higher = __shfl_sync(WARP, above, (lane() + gap) % 32);
      above += lane() + gap < 32 ? higher : 0;
    }
    return __popc(__ballot_sync(WARP, above - 1 >= rule::CAP * job.call.refine * body_rows(job, token)));
  }

  // For the members of one token's group that this lane has. It is negative below the floor.
  DEV Floats levels(int slot, const Softmax& softmax, const Affine (&affine)[QUADS], PageGain gain, int first, const Range (&seen)[QUADS]) const {
    Floats most = {-1, -1, -1, -1};
#pragma unroll
    for (int quad = slot * TOKEN_QUADS; quad < (slot + 1) * TOKEN_QUADS; ++quad) {
      const Floats x = softmax.logits(quad, affine[quad], gain, job.call.softcap);
#pragma unroll
      for (int r = 0; r < 4; ++r)
        if (seen[quad].has(first + 4 * lane_g() + r)) most[r] = fmaxf(most[r], (x[r] - floors[quad]) * rule::LEVELS_AN_OCTAVE);
    }
    return most;
  }

  // The row is rotated and scaled as its page is, and so joins the same sums. `picks` has bit 4 x quad.
  DEV void add(Softmax& softmax, const RawQueries& raw, PageGain gain, const ExactRow<Real>& row, u32 picks) const {
    float dots[QUADS] = {};
#pragma unroll
    for (int i = 0; i < KSide::TILES; ++i) {
      const Floats key = row.tile(i);
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) {
        const Floats q = raw[quad][i][lane()];
#pragma unroll
        for (int r = 0; r < 4; ++r) dots[quad] = fmaf(q[r], key[r], dots[quad]);
      }
    }
    Floats value[VSide::TILES];
#pragma unroll
    for (int i = 0; i < VSide::TILES; ++i) value[i] = row.tile(KSide::TILES + i);
    float factor = gain.v_inverse;
    if constexpr (VSide::SIGNED) flip_signs(value);
    if constexpr (VPage::QUANTIZED) factor *= hadamard(value);
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad)
      if (picks >> 4 * quad & 1)
        softmax.include(quad, sum_over_g(dots[quad]) * (job.call.scale * LOG2_E), job.call.softcap, gain, value, factor);
  }
};
