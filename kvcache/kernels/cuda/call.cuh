// The argument of a launch. `CALL` in call.py has the same fields, and the CPU kernel takes it too.

struct View {  // [rows, heads, tokens, channels]
  i64 at, row, head, token, channel;  // an address, and strides in elements
  template <class T> __device__ T& of(int r, int h, int t, int c) const {
    return ((T*)at)[r * row + h * head + t * token + c * channel];
  }
};

struct Call {
  View q, k, v, out;          // the new tokens, in the cache's dtype, at any alignment
  View lse;                   // float32 and in nats; its address is 0 if it is not wanted
  const float* sink_logits;   // one for each query head, or null
  i64 first_row, rows;        // the views hold these rows of the cache
  i64 tokens;                 // 1 to 16
  float scale, softcap;       // a softcap of 0 is none
  u8 *ring_k, *ring_v;        // see store/ring.py
  u16* ring_energy;           // null unless K is conditioned
  i64* lengths;               // each row's tokens before this call; the kernel advances them
  i64* directory;             // see store/table.py
  const i64* borders;         // for each row, the first page to read; null for 0
  i64 far;                    // the CPU alone: read the pages before the border, and nothing else
  i64 batch, kv_heads, group;
  i64 tail, sinks, window, sink_slots, ring_slots;  // see spec.py
  i64 exact_splits, body_splits;                    // of an invariant CUDA kernel: see shapes.py
  unsigned long long* ledger;                       // with `refine`, which is the share: see kernels/refine.py
  double refine;
};
