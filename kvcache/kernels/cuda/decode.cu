// One decode step in one launch: append, attention over body, ring and sinks, and the merge.
//
// The grid is (splits, KV heads x query blocks, rows), whatever the lengths are. Those live in device
// memory, and each block works out its share from them, so the split follows positions and never tiers.
// With `refine` it is three launches, each compiled for its STAGE: see refine.cuh.
// source.py supplies Real, KSide, VSide, KPage, VPage, PAGE_BYTES, TRAILER_AT and the fields of `Variant`.
//
// An INVARIANT kernel has as many splits whatever the call is, and deals pages and exact strips round them by
// their numbers. So each sum has the same terms in the same order, but for masked ones, which add zero. Each warp
// takes one strip of every page of its split, so no warp has more than a strip over its share at any length.
static_assert(!INVARIANT || WARPS == STRIPS);

union Scratch {
  StagedQueries staged;
  Partial partial;
};

// Every block that reads the ring first writes the new tokens there. They all write the same bytes.
// Only the encoder reads the energy, so that is left to one block of each head.
DEV void append(const Job& job) {
  const Call& call = job.call;
  constexpr int K_WIDTH = 32 * KSide::TILES, V_WIDTH = 32 * VSide::TILES, WIDTH = K_WIDTH > V_WIDTH ? K_WIDTH : V_WIDTH;
  const bool weighs = KSide::CONDITIONED && blockIdx.x == 0 && job.first_query == 0;
  for (int at = threadIdx.x; at < call.tokens * WIDTH; at += WARPS * 32) {
    const int token = at / WIDTH, channel = at % WIDTH, position = job.length + token;
    const Real k = channel < KSide::DIM ? call.k.of<Real>(job.row, job.head, token, channel) : Real{};
    const Real v = channel < VSide::DIM ? call.v.of<Real>(job.row, job.head, token, channel) : Real{};
    float energy = 0;
    if (weighs && channel < KSide::DIM)
#pragma unroll 4
      for (int member = 0; member < call.group; ++member) {
        const float q = call.q.of<Real>(job.row, job.head * call.group + member, token, channel).value();
        energy = fmaf(q, q, energy);
      }
    const i64 slot = job.first_slot() + (position < call.sinks ? position : job.ring_slot(position));
    if (channel < K_WIDTH) ((Real*)call.ring_k)[slot * K_WIDTH + channel] = k;
    if (channel < V_WIDTH) ((Real*)call.ring_v)[slot * V_WIDTH + channel] = v;
    if (weighs && channel < K_WIDTH) call.ring_energy[slot * K_WIDTH + channel] = bfloat16::of(energy / call.group).bits;
  }
}

DEV void read_exact(const Job& job, int split, const RawQueries& raw, Scratch& scratch) {
  if (STAGE == COUNTING) return;
  const Call& call = job.call;
  const int strips = job.sink_strips + job.ring.to - job.ring.from;
  Plain<Real, KSide> keys;
  Plain<Real, VSide> values;
  Softmax softmax;
  Affine affine[QUADS];
  stage<decltype(keys)>(scratch.staged, affine, raw, nullptr, call.scale);
  const int begin = warp() < EXACT_WARPS ? split * EXACT_WARPS + warp() : strips;
  for (int i = begin; i < strips; i += job.exact_splits * EXACT_WARPS) {
    const bool is_sink = i < job.sink_strips;
    const int first = 32 * (is_sink ? i : i - job.sink_strips + job.ring.from);
    auto seen_by = [&](int position) {
      return is_sink ? Range{0, min((int)call.sinks, position + 1)} : Range{job.exact_start(position), position + 1};
    };
    Range seen[QUADS];
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) seen[quad] = seen_by(job.position(quad));
    const i64 slot = job.first_slot() + (is_sink ? first : job.ring_slot(first));
    keys.fetch(call.ring_k + slot * 32 * KSide::TILES * sizeof(Real), 0);
    values.fetch(call.ring_v + slot * 32 * VSide::TILES * sizeof(Real), 0);
    values.from = seen_by(job.length).from - first, values.to = seen_by(job.total() - 1).to - first;
    if (INVARIANT && values.from >= 32) continue;
    softmax.score(keys, scratch.staged, affine);
    softmax.weigh(affine, {1, 0, 1}, call.softcap, first, seen);
    if constexpr (READS_VALUES) softmax.accumulate(values, [] {});
  }
  write_partial<false>(scratch.partial, softmax);
}

// The strips of the body that a warp reads.
struct Walk {
  int begin, end, step;

  DEV Walk(const Job& job, int split) {
    const int workers = job.body_splits * WARPS, me = (split - job.exact_splits) * WARPS + warp();
    if constexpr (INVARIANT) {
      const int first = job.body.from / STRIPS * STRIPS;
      begin = first + (me + workers - first % workers) % workers, end = job.body.to, step = workers;
    } else {  // adjacent strips, since a page costs one conditioning of the queries in each warp that enters it
      const int share = (job.body.to - job.body.from) / workers, extra = (job.body.to - job.body.from) % workers;
      begin = job.body.from + me * share + min(me, extra), end = begin + share + (me < extra), step = 1;
    }
  }
};

// Stages the queries for a page, unless they are `staged` already and the page does not change them.
DEV PageGain enter(const u8* page, Scratch& scratch, Affine (&affine)[QUADS], const RawQueries& raw, float scale, bool staged) {
  const auto exponents = *(const Vector<float, 2>*)(page + TRAILER_AT);
  if (KPage::QUANTIZED || !staged) stage<KPage>(scratch.staged, affine, raw, page, scale);
  const float k = exponents[0] + KPage::EXPONENT, v = exponents[1] + VPage::EXPONENT;
  return {fast_exp2(k), v, fast_exp2(-v)};
}

// Where warps share their pages, each enters one of the next WARPS for them all, so a page is conditioned once.
struct Entered {
  Affine affine[QUADS][4];
  PageGain gain;

  // The whole block calls it. `page` is null if there is none left for this warp.
  DEV void enter_for_all(const u8* page, Scratch& scratch, const RawQueries& raw, float scale) {
    __syncthreads();
    if (page) {
      Affine found[QUADS];
      gain = enter(page, scratch, found, raw, scale, false);
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) affine[quad][lane_c()] = found[quad];
    }
    __syncthreads();
  }
};

DEV void read_body(const Job& job, int split, const RawQueries& raw, Scratch (&scratch)[WARPS], i64 table, int table_mask) {
  const Call& call = job.call;
  const Walk walk(job, split);
  const int begin = walk.begin, end = walk.end, me = warp();
  auto slot_of = [&](int strip, int column) {
    const int entry = (strip / STRIPS & table_mask) * (STAGE == WHOLE ? 1 : 2) + column;
    return global<const i64>(table)[entry * call.batch + job.cache_row()];
  };
  auto page_of = [&](int strip) { return global<const u8>(slot_of(strip, 0) + job.head * PAGE_BYTES); };
  auto exact_rows_of = [&](int strip) {
    return global<const u8>(slot_of(strip, 1) + (job.head * STRIPS + strip % STRIPS) * 32 * ExactRow<Real>::BYTES);
  };
  Range seen[QUADS];
#pragma unroll
  for (int quad = 0; quad < QUADS; ++quad) seen[quad] = {job.window_start(job.position(quad)), job.body_end(job.position(quad))};
  KPage keys;
  VPage values;
  Softmax softmax;
  Affine affine[QUADS];
  PageGain gain;
  const u8* page = nullptr;
  if (begin < end) keys.fetch(page = page_of(begin), begin % STRIPS);
  Picker picker(job);
  // V is in flight while K is worked on, and the next K while V is. Each is asked for just after the other
  // has arrived, and no sooner: ptxas gives both one scoreboard, so a wait for one is a wait for both.
  for (int strip = begin, turn = 0; strip < end; strip += walk.step, turn = (turn + 1) % WARPS) {
    if constexpr (INVARIANT) {
      __shared__ Entered entered[WARPS];
      if (const int mine = strip + me * walk.step; turn == 0)
        entered[me].enter_for_all(mine < end ? page_of(mine) : nullptr, scratch[me], raw, call.scale);
      gain = entered[turn].gain;
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) affine[quad] = entered[turn].affine[quad][lane_c()];
    } else if (strip == begin || strip % STRIPS == 0) {
      gain = enter(page, scratch[me], affine, raw, call.scale, strip != begin);
    }
    if constexpr (READS_VALUES) values.fetch(page + KSide::BYTES, strip % STRIPS);
    const int next = strip + walk.step;
    if (next < end && (INVARIANT || next % STRIPS == 0)) page = page_of(next);
    auto fetch_next = [&] {
      if (next < end) keys.fetch(page, next % STRIPS);
    };
    const StagedQueries& staged = scratch[INVARIANT ? turn : me].staged;
    if constexpr (READS_VALUES) {
      softmax.score(keys, staged, affine);
      const u32 picks = STAGE == REFINING ? picker.pick(softmax, affine, gain, 32 * strip, seen) : 0;
      softmax.weigh(affine, gain, call.softcap, 32 * strip, seen, picks);
      softmax.accumulate(values, fetch_next);
      if constexpr (STAGE == REFINING) picker.refine(softmax, raw, gain, picks, [&] { return exact_rows_of(strip); });
    } else {
      KPage arrived = keys;
      fetch_next();
      softmax.score(arrived, staged, affine);
      if constexpr (STAGE == COUNTING) picker.count(softmax, affine, gain, 32 * strip, seen);
      else softmax.weigh(affine, gain, call.softcap, 32 * strip, seen);
    }
  }
  if (STAGE == COUNTING) return;
  if constexpr (STAGE == REFINING) picker.report();
  if constexpr (INVARIANT) __syncthreads();  // other warps read the staged queries that this overwrites
  write_partial<VPage::QUANTIZED && READS_VALUES>(scratch[me].partial, softmax);
}

DEV void write_output(const Job& job, Sum<1> sum, int quad, int tile) {
  const Call& call = job.call;
  const QueryId id = job.query(quad);
  if (id.token >= call.tokens) return;
  const int head = job.head * call.group + id.member;
  const float kept = call.sink_logits ? sum.admit({call.sink_logits[head] * LOG2_E, 1})[0] : 1;
  if (job.refused()) sum.norm.total = __uint_as_float(0x7fc00000);  // NaN
  auto lse = [&] { return sum.norm.peak + log2f(sum.norm.total); };
  if constexpr (STAGE == MEASURING) return open_survey(job, id, lse());
  if (STAGE == REFINING && tile == 0 && lane_g() == 0) close_survey(job, id, lse());
#pragma unroll
  for (int r = 0; r < 4; ++r)
    if (const int channel = 32 * tile + 4 * lane_g() + r; channel < VSide::DIM)
      call.out.of<Real>(job.row, head, id.token, channel) = Real::of(fmaf(sum.out[0][r], kept / sum.norm.total, 0));  // no -0
  if (call.lse.at && tile == 0 && lane_g() == 0)
    call.lse.of<float>(job.row, head, id.token, 0) = lse() / LOG2_E;
}

// `counters` has one for each (row, blockIdx.y), then one for each row. They are zero between launches.
extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM) decode(const Call call, Partial* partials, int* counters) {
  __shared__ RawQueries raw;
  __shared__ Scratch scratch[WARPS];
  __shared__ bool merges;
  const i64 table = call.directory[0], table_mask = call.directory[1];
  Job job(call);
  load_queries(raw, call, job.row, job.head, job.first_query);
  job.split();
  const int unit = blockIdx.z * gridDim.y + blockIdx.y, busy = job.exact_splits + job.body_splits;
  partials += unit * gridDim.x;

  if ((STAGE == WHOLE || STAGE == MEASURING) && blockIdx.x < job.exact_splits) append(job);
  __syncthreads();
  for (int split = blockIdx.x; split < busy; split += gridDim.x) {
    if (split < job.exact_splits) read_exact(job, split, raw, scratch[warp()]);
    else read_body(job, split, raw, scratch, table, table_mask);
    if constexpr (INVARIANT) {
      if (STAGE != COUNTING) fold_warps(partials[blockIdx.x], split == blockIdx.x, scratch);
    } else {
      join_warps(scratch, [&](const Sum<1>& sum, int quad, int tile) { sum.write(partials[blockIdx.x], quad, tile); });
      break;  // each split has a block
    }
  }

  if (STAGE == COUNTING) return;
  // Idle blocks are counted too: the length and the limit may only change once every block has read them.
  __syncthreads();
  if (threadIdx.x == 0) merges = arrives_last(counters + unit, gridDim.x);
  __syncthreads();
  if (!merges) return;
  gather(scratch[warp()].partial, partials, INVARIANT ? min(busy, (int)gridDim.x) : busy);
  join_warps(scratch, [&](const Sum<1>& sum, int quad, int tile) { write_output(job, sum, quad, tile); });
  if (READS_VALUES && threadIdx.x == WARPS * 32 - 1 && arrives_last(counters + gridDim.z * gridDim.y + job.row, gridDim.y)) {
    if (job.refused()) call.directory[2 + job.cache_row()] = -1;
    else call.lengths[job.cache_row()] = job.total();
  }
}
