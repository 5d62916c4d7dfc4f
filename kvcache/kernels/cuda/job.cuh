// What one block does. The rules are those of spec.py.

// Warps of a block that read exact tokens. It is the same for every format, and so are their sums.
constexpr int EXACT_WARPS = 4;
// An exact strip takes about as long as this many packed ones.
constexpr int EXACT_COST = 4;

struct Job {
  const Call& call;
  int row, head, first_query, length, limit;
  Range body, ring;  // strips that any of the new tokens reads
  int sink_strips, exact_splits, body_splits;

  DEV int body_end(int position) const { return max(position - (int)call.tail, 0) / PAGE * PAGE; }
  DEV int window_start(int position) const { return max(position - (int)call.window + 1, (int)call.sinks); }
  DEV int exact_start(int position) const { return max(body_end(position), window_start(position)); }
  DEV int total() const { return length + call.tokens; }
  DEV bool refused() const { return !exact_splits; }
  DEV int cache_row() const { return call.first_row + row; }
  DEV i64 first_slot() const { return (cache_row() * call.kv_heads + head) * (call.sink_slots + call.ring_slots); }
  DEV int ring_slot(int position) const { return call.sink_slots + position % (int)call.ring_slots; }
  DEV QueryId query(int quad) const { return QueryId(call, first_query + 4 * quad + lane_c()); }
  DEV int position(int quad) const { return length + query(quad).token; }
  static DEV Range strips(int from, int to) { return from < to ? Range{from / 32, ceil_div(to, 32)} : Range{0, 0}; }

  DEV Job(const Call& call) : call(call), row(blockIdx.z) {
    head = blockIdx.y % (int)call.kv_heads, first_query = blockIdx.y / (int)call.kv_heads * QUADS * 4;
    length = call.lengths[cache_row()], limit = call.directory[2 + cache_row()];
  }

  // Apart from the constructor, so that other loads can start while the length is on its way.
  DEV void split() {
    length = __shfl_sync(WARP, length, 0);
    const int border = call.borders ? call.borders[cache_row()] * PAGE : 0;
    body = strips(max(window_start(length), border), body_end(total() - 1));
    ring = strips(exact_start(length), total());
    INVARIANT ? deal() : share();
    if (__any_sync(WARP, total() > limit)) exact_splits = body_splits = 0;
  }

 private:
  DEV void share() {
    sink_strips = ceil_div(min((int)call.sinks, total()), 32);
    const int exact = sink_strips + ring.to - ring.from, packed = body.to - body.from, splits = gridDim.x;
    const int fair = (splits - (packed > 0)) * EXACT_COST * exact / (EXACT_COST * exact + packed);
    exact_splits = max(min(fair, ceil_div(exact, EXACT_WARPS)), 1);
    body_splits = min(splits - exact_splits, ceil_div(packed, WARPS));
  }

  DEV void deal() {
    sink_strips = call.sink_slots / 32, exact_splits = call.exact_splits;
    body_splits = min((int)call.body_splits, body.to / STRIPS);  // the rest have had no page yet
    ring.from -= ring.from % (exact_splits * EXACT_WARPS);
  }
};
