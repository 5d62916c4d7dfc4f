// A lane's codes of one tile, and the three ways from a code to its level: see formats/books.py.
// Each gives a Tile of exact fp16 numbers, which are the levels divided by 2^EXPONENT.

constexpr u32 BOTH = 0x10001u;  // times a 16-bit value: that value in both halves of a word

// A lane's share of one bit plane of a tile.
template <int BITS> struct Plane {
  Words<BITS> words;
  DEV void load(const u8* plane, int tile) { words = ((const Words<BITS>*)plane)[tile * 32 + lane()]; }
  static DEV int position(int r, int j) { return BITS * (r % (4 / BITS) * 4 + j); }
  // ORs the fields of pair j of row r into both halves of `into`, at bit `at`.
  DEV u32 insert(int r, int j, int at, u32 into) const {
    const u32 word = words[r / (4 / BITS)];
    const int shift = position(r, j) - at;
    return and_or(shift >= 0 ? word >> shift : word << -shift, ((1u << BITS) - 1) * BOTH << at, into);
  }
};
template <> struct Plane<0> {
  DEV void load(const u8*, int) {}
  DEV u32 insert(int, int, int, u32 into) const { return into; }
};

template <int LOW, int HIGH> struct Codes {
  static constexpr int BITS = LOW + HIGH;
  Plane<LOW> low;
  Plane<HIGH> high;
  DEV u32 insert(int r, int j, int at, u32 into) const { return high.insert(r, j, at + LOW, low.insert(r, j, at, into)); }
  // A bit of an fp16 mantissa that a pair can be put at. It varies, so that pairs share shifts.
  static DEV int place(int r, int j) { return BITS <= 5 ? Plane<LOW>::position(r, j) % 8 : 0; }
};

template <class Pair> DEV Tile tile_of(Pair pair) {
  Tile tile;
#pragma unroll
  for (int i = 0; i < 16; ++i) tile.pairs[i / 4][i % 4] = pair(i / 4, i % 4);
  return tile;
}

// A code at bit `at` of the mantissa of 2^(10 - at) adds itself to that number, so one subtraction
// gives code - zero. `at` is at least 1, as zero may end in a half.
template <int TWICE_ZERO> struct Even {
  static constexpr int EXPONENT = 0;
  template <class Codes> static DEV Tile of(const Codes& codes) {
    return tile_of([&](int r, int j) {
      const int at = 1 + codes.place(r, j);
      const u32 base = ((25 - at) << 10) * BOTH;
      return half2_sub(codes.insert(r, j, at, base), base + (TWICE_ZERO << (at - 1)) * BOTH);
    });
  }
};

// The first three arguments are the bits of fp16 numbers. A bare point is a subnormal, and SLOPE allows for that.
template <u32 SLOPE, u32 MINUS_MIDDLE, u32 LINEAR, u32 MULTIPLIER> struct Curve {
  static constexpr int EXPONENT = 24;
  template <class Codes> static DEV Tile of(const Codes& codes) {
    return tile_of([&](int r, int j) {
      const int at = codes.place(r, j);
      u32 points = codes.insert(r, j, at, 0);
      if constexpr (MULTIPLIER > 1) points = points * MULTIPLIER & ((1 << Codes::BITS) - 1) * BOTH << at;
      const u32 t = half2_fma(points, (SLOPE - (at << 10)) * BOTH, MINUS_MIDDLE * BOTH);
      return half2_mul(t, half2_fma(t, t, LINEAR * BOTH));
    });
  }
};

// The sizes of 8 negative levels and of 8 others, a byte each. A permute looks up four codes in either
// half, and gives 0 for those of the other, since it takes their top bit to ask for a byte's sign.
template <u32 MINUS_0, u32 MINUS_4, u32 PLUS_0, u32 PLUS_4> struct Table {
  static constexpr int EXPONENT = 0;
  static DEV Tile of(const Codes<4, 0>& codes) {
    // threadIdx.y is 0. ptxas would load a known constant into a register again for each permute.
    const u32 minus = MINUS_0 + threadIdx.y, plus = PLUS_0 + threadIdx.y;
    return tile_of([&](int r, int j) {
      const u32 word = __byte_perm(codes.low.words[r], 0, 0x3120);  // each half now has two pairs
      const int shift = j / 2 * 16;
      const u32 bytes = 0x80808080u + permute(plus, PLUS_4, (word ^ 0x88888888u) >> shift) - permute(minus, MINUS_4, word >> shift);
      return half2_sub(__byte_perm(bytes, 0x64, j % 2 ? 0x4341 : 0x4240), 0x6480 * BOTH);  // 0x6400 is 1024
    });
  }
};

// The windows of a trellis, in the place of codes: see formats/trellis.py. In each half of a pair, a
// token's channels run along j for K and along r for V, so a lane has four runs of four steps.
template <bool IS_KEY, int START_BITS> struct Trellis {
  template <int WINDOW> struct Windows {
    static constexpr int BITS = WINDOW;
    Tile found;
    DEV u32 insert(int r, int j, int, u32) const { return found.pairs[r][j]; }
    static DEV int place(int, int) { return 0; }
  };
  Words<IS_KEY ? 1 : 2> starts;
  u32 ends[4];  // the states that this lane's runs ended in, in the tile before

  DEV void load(const u8* bytes) { starts = ((const decltype(starts)*)bytes)[IS_KEY ? lane_g() : lane_c()]; }

  // Tiles must come in order.
  template <class Codes> DEV auto windows(const Codes& codes, int tile) {
    constexpr u32 STATE = ((1 << START_BITS) - 1) * BOTH;
    const bool is_last = IS_KEY ? lane_c() == 3 : lane_g() == 7;
    const int before = IS_KEY ? 4 * lane_g() + (lane_c() + 3) % 4 : (lane() + 28) % 32;
    Windows<START_BITS + Codes::BITS> windows;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      auto code = [&](int step) { return codes.insert(IS_KEY ? run : step, IS_KEY ? step : run, 0, 0); };
      if (tile == 0) ends[run] = __byte_perm(starts[0], starts[!IS_KEY], 0x4400 + 0x1111 * run) & STATE;
      u32 end = 0;
#pragma unroll
      for (int step = 4 - START_BITS / Codes::BITS; step < 4; ++step) end = (end << Codes::BITS) + code(step);
      u32 window = __shfl_sync(WARP, is_last ? ends[run] : end, before);
      if (IS_KEY) window = pair_of(window, 1, end, 0);  // the high half goes on from the low one
      ends[run] = end;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        window = ((step ? window & STATE : window) << Codes::BITS) + code(step);
        windows.found.pairs[IS_KEY ? run : step][IS_KEY ? step : run] = window;
      }
    }
    return windows;
  }
};
template <bool IS_KEY> struct Trellis<IS_KEY, 0> {
  DEV void load(const u8*) {}
  template <class Codes> DEV const Codes& windows(const Codes& codes, int) { return codes; }
};
