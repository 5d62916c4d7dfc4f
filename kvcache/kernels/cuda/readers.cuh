// Readers turn one strip (32 tokens) of K or V into tiles, straight from memory to registers.
//
//   fetch(side, strip)      starts on a strip
//   load(i)                 tile i as it is stored
//   unpack(stored, i, part) that tile as 16-bit floats; the PARTS parts sum to it, with no rounding
//   scales(i)               what multiplies block i of tokens 4g to 4g + 3. It goes on a score or a weight,
//                           in float32, and never on each value.
//   offsets(i), columns(i)  where a side has them: what is then added, and what multiplies V's tile i by channel

constexpr int PAGE = 128, STRIPS = PAGE / 32;

// COUNT fields of fp16 numbers, of which a lane takes four each. They lie PITCH numbers apart.
template <int COUNT, int PITCH> struct Halves {
  const Words<2>* first;
  Words<2> held[AHEAD && COUNT ? COUNT : 1];

  DEV void fetch(const u8* field, int strip) {
    first = (const Words<2>*)field + strip * 8 + lane_g();
#pragma unroll
    for (int i = 0; i < AHEAD * COUNT; ++i) held[i] = first[i * PITCH / 4];
  }
  DEV Floats operator()(int i) const { return halves_to_floats(AHEAD ? held[AHEAD * i] : first[i * PITCH / 4]); }
};

// Any quantized format. `Side` is generated from formats/layout.py. Where registers allow (AHEAD),
// `fetch` loads the whole strip, so that it arrives while the other side is being worked on.
template <class Side, class Levels> struct Packed : Side {
  static constexpr bool QUANTIZED = true, WIDE = false, OFFSETS = Side::TOKEN_OFFSETS, COLUMNS = Side::HAS_COLUMNS;
  static constexpr int PARTS = 1, TILES = Side::TILES, SCALES = Side::SCALES, EXPONENT = Levels::EXPONENT;
  using Stored = Codes<Side::LOW, Side::HIGH>;
  const u8* side;
  int strip;
  Stored held[AHEAD ? TILES : 1];
  Halves<SCALES, PAGE> scales;
  Halves<OFFSETS * SCALES, PAGE> offsets;
  Halves<COLUMNS && !Side::IS_KEY ? TILES : 0, 32> columns;
  Trellis<Side::IS_KEY, Side::START_BITS> trellis;

  DEV Stored read(int i) const {
    Stored stored;
    stored.low.load(side, strip * TILES + i);
    stored.high.load(side + STRIPS * TILES * 128 * Side::LOW, strip * TILES + i);
    return stored;
  }

  DEV void fetch(const u8* side_, int strip_) {
    side = side_, strip = strip_;
#pragma unroll
    for (int i = 0; i < AHEAD * TILES; ++i) held[i] = read(i);
    scales.fetch(side + Side::SCALES_AT, strip);
    offsets.fetch(side + Side::OFFSETS_AT, strip);
    columns.fetch(side + Side::STATISTICS_AT, 0);
    trellis.load(side + Side::STARTS_AT + 32 * strip);
  }
  DEV Stored load(int i) const { return AHEAD ? held[AHEAD * i] : read(i); }
  DEV Tile unpack(const Stored& stored, int i, int) { return Levels::of(trellis.windows(stored, i)); }
};

// Rows of a dtype, token by token: the ring, and the pages of plain formats.
template <class T, class Side> struct Plain : Side {
  static constexpr bool QUANTIZED = false, WIDE = T::WIDE, OFFSETS = false, COLUMNS = false;
  static constexpr int PARTS = sizeof(T) == 4 ? 3 : 1, TILES = Side::TILES, SCALES = 1, EXPONENT = 0;
  // A lane takes 8 channels of 4 keys, or 4 channels of 8 values.
  static constexpr int TOKENS = Side::IS_KEY ? 4 : 8, CHANNELS = 32 / TOKENS;
  using Piece = Words<CHANNELS * sizeof(T) / 4>;
  struct Stored { Piece pieces[TOKENS]; };
  const T* rows;
  int from = 0, to = 32;  // tokens of the strip outside these may hold any bytes, and 0 x NaN is NaN

  DEV void fetch(const u8* side, int strip) { rows = (const T*)side + strip * 32 * 32 * TILES; }

  DEV Stored load(int i) const {
    const int first = TOKENS * (Side::IS_KEY ? lane_g() : lane_c()), channel = CHANNELS * (Side::IS_KEY ? lane_c() : lane_g());
    Stored stored = {};
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      if (Side::IS_KEY || (first + t >= from && first + t < to))  // a stray key only spoils its own, masked, score
        stored.pieces[t] = *(const Piece*)(rows + ((first + t) * TILES + i) * 32 + channel);
    return stored;
  }

  static DEV Tile unpack(const Stored& stored, int, int part) {
    auto word = [&](int r, int k) {
      const Piece& piece = stored.pieces[Side::IS_KEY ? r : k];
      const int channel = Side::IS_KEY ? k : r;
      return PARTS > 1 ? bfloat_part(__uint_as_float(piece[channel * sizeof(T) / 4]), part) : piece[channel / 2];
    };
    return tile_of([&](int r, int j) {
      const int half = PARTS > 1 ? 1 : (Side::IS_KEY ? j : r) % 2;
      return pair_of(word(r, j), half, word(r, j + 4), half);
    });
  }

  DEV Floats scales(int) const { return {1, 1, 1, 1}; }
};
