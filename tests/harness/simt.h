// Stands in for ptx.cuh and CUDA's built-ins, so that the kernel's own source runs on the CPU.
//
// Each thread is a fiber. A lane runs until it needs its warp, and a warp until it needs its block, so
// a missing barrier reads stale data. Blocks run one at a time, in a scrambled order.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
#define DEV inline
#define __device__
#define __global__
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)

struct Dim { u32 x, y, z; };
static Dim threadIdx, blockIdx, gridDim;

namespace simt {
constexpr int MOST_THREADS = 256, STACK = 128 << 10;
enum State { RUNNING, AT_WARP, AT_BLOCK, DONE };
struct Fiber { jmp_buf resume; State state; bool started; int turn; };
using Mail = u32[32][6];
static Fiber fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static Mail mail[MOST_THREADS / 32][2];  // two, as a lane may post again before the others have read
static jmp_buf scheduler;
static void (*kernel)();

inline void yield(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void resume(u32 thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK;
  makecontext(&context, +[] { kernel(), yield(DONE); }, 0);
  setcontext(&context);
}

// False if its lanes part ways at a barrier, which on a GPU is undefined.
inline bool run_warp(int first) {
  do {
    for (int lane = 0; lane < 32; ++lane) resume(first + lane);
    for (int lane = 1; lane < 32; ++lane)
      if (fibers[first + lane].state != fibers[first].state) return false;
  } while (fibers[first].state == AT_WARP);
  return true;
}

inline bool run_block(int threads) {
  memset(fibers, 0, sizeof fibers);
  do
    for (int first = threads - 32; first >= 0; first -= 32)
      if (!run_warp(first) || fibers[first].state != fibers[threads - 32].state) return false;
  while (fibers[0].state != DONE);
  return true;
}

inline bool launch(Dim grid, int threads, void (*body)()) {
  static u32 launches;
  const u32 blocks = grid.x * grid.y * grid.z, shift = ++launches;
  gridDim = grid, kernel = body;
  for (u32 i = 0; i < blocks; ++i) {
    const u32 block = (7919ull * i + shift) % blocks;
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    if (!run_block(threads)) return false;
  }
  return true;
}

// Posts this lane's words, and returns those of the whole warp.
template <class... Word> const Mail& exchange(Word... words) {
  Mail& box = mail[threadIdx.x / 32][fibers[threadIdx.x].turn ^= 1];
  const u32 mine[] = {words...};
  memcpy(box[threadIdx.x % 32], mine, sizeof mine);
  yield(AT_WARP);
  return box;
}

template <class To, class From> To bits(From x) { return __builtin_bit_cast(To, x); }
inline u16 half_of(u32 pair, int i) { return pair >> 16 * i; }
inline float f16(u16 x) { return bits<_Float16>(x); }
inline float bf16(u16 x) { return bits<float>((u32)x << 16); }

// Words 0 to 3 are A's registers and 4 and 5 are B's, as in the PTX manual's figures for m16n8k16.
inline void mma(float* top, float* bottom, const Mail& box, int depth, float (*value)(u16)) {
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  for (int k = 0; k < depth; ++k)
    for (int e = 0; e < 2; ++e) {
      const u32* a = box[4 * g + k % 8 / 2] + k / 8 * 2;
      const float b = value(half_of(box[4 * (2 * c + e) + k % 8 / 2][4 + k / 8], k % 2));
      top[e] += value(half_of(a[0], k % 2)) * b, bottom[e] += value(half_of(a[1], k % 2)) * b;
    }
}
}  // namespace simt

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(u32 x) { return simt::bits<float>(x); }
inline u32 __float_as_uint(float x) { return simt::bits<u32>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline void __syncthreads() { simt::yield(simt::AT_BLOCK); }
inline void __syncwarp() { simt::yield(simt::AT_WARP); }
inline void __threadfence() {}
template <class T> T atomicAdd(T* counter, T step) { return (*counter += step) - step; }
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __ffs(u32 x) { return __builtin_ffs(x); }
inline u32 permute(u32 a, u32 b, u32 selectors) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const signed char byte = ((i64)b << 32 | a) >> 8 * (selectors & 7);
    picked |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return picked;
}
inline u32 __byte_perm(u32 a, u32 b, u32 selectors) { return permute(a, b, selectors & 0x7777); }
template <class T> T __shfl_sync(u32, T x, int lane) { return simt::bits<T>(simt::exchange(simt::bits<u32>(x))[lane][0]); }
template <class T> T __shfl_xor_sync(u32 mask, T x, int lanes) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ lanes); }
inline u32 __ballot_sync(u32, bool x) {
  u32 votes = 0;
  for (const auto& posted : simt::exchange((u32)x)) votes = votes >> 1 | posted[0] << 31;
  return votes;
}
inline bool __any_sync(u32 mask, bool x) { return __ballot_sync(mask, x); }

inline float half_to_float(u16 h) { return simt::f16(h); }
inline u16 float_to_half(float x) { return simt::bits<u16>((_Float16)x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline u32 and_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }
template <class T> T* global(i64 address) { return (T*)address; }
inline u32 half2_sub(u32 a, u32 b) {
  return float_to_half(simt::f16(a) - simt::f16(b)) | (u32)float_to_half(simt::f16(a >> 16) - simt::f16(b >> 16)) << 16;
}
inline u32 half2_fma(u32 a, u32 b, u32 c) {
  auto one = [](u16 a, u16 b, u16 c) { return simt::bits<u16>((_Float16)((double)simt::f16(a) * simt::f16(b) + simt::f16(c))); };
  return one(a, b, c) | (u32)one(a >> 16, b >> 16, c >> 16) << 16;
}
inline u32 half2_mul(u32 a, u32 b) { return half2_fma(a, b, 0); }
inline u32 transpose8x8(u32 a) {
  const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  const auto& box = simt::exchange(a);
  return simt::half_of(box[8 * c + g / 2][0], g % 2) | (u32)simt::half_of(box[8 * c + 4 + g / 2][0], g % 2) << 16;
}
#if __CUDA_ARCH__ >= 800
inline u32 half2_of(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }
template <class... Word> void mma_f16(float* top, float* bottom, Word... words) {
  simt::mma(top, bottom, simt::exchange(words...), 16, simt::f16);
}
template <class... Word> void mma_bf16(float* top, float* bottom, Word... words) {
  simt::mma(top, bottom, simt::exchange(words...), 16, simt::bf16);
}
#else
inline void mma_f16_k8(float* top, float* bottom, u32 a0, u32 a1, u32 b0) {
  simt::mma(top, bottom, simt::exchange(a0, a1, 0u, 0u, b0), 8, simt::f16);
}
#endif
