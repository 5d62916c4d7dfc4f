// The only hardware-specific lines. No header is included, so NVRTC needs no CUDA toolkit.
// Two 16-bit values travel in one 32-bit register, the first in the low half.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
#define DEV __device__ __forceinline__

DEV u32 half2_sub(u32 a, u32 b) { u32 d; asm("sub.f16x2 %0,%1,%2;" : "=r"(d) : "r"(a), "r"(b)); return d; }
DEV u32 half2_mul(u32 a, u32 b) { u32 d; asm("mul.rn.f16x2 %0,%1,%2;" : "=r"(d) : "r"(a), "r"(b)); return d; }
DEV u32 half2_fma(u32 a, u32 b, u32 c) { u32 d; asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }
DEV float half_to_float(u16 h) { float d; asm("cvt.f32.f16 %0,%1;" : "=f"(d) : "h"(h)); return d; }
DEV u16 float_to_half(float x) { u16 d; asm("cvt.rn.f16.f32 %0,%1;" : "=h"(d) : "f"(x)); return d; }
DEV float fast_exp2(float x) { float d; asm("ex2.approx.ftz.f32 %0,%1;" : "=f"(d) : "f"(x)); return d; }

// (a & mask) | b. Left to itself, the compiler spends two instructions when mask and b are constants.
DEV u32 and_or(u32 a, u32 mask, u32 b) {
  u32 d;
  asm("lop3.b32 %0,%1,%2,%3,0xea;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
  return d;
}

// As __byte_perm, but a selector whose top bit is set gives 8 copies of its byte's top bit.
DEV u32 permute(u32 a, u32 b, u32 selectors) {
  u32 d;
  asm("prmt.b32 %0,%1,%2,%3;" : "=r"(d) : "r"(a), "r"(b), "r"(selectors));
  return d;
}

// An address that was read from memory. Pinned host pages lie in the global window too.
template <class T> DEV T* global(i64 address) { return (T*)__cvta_global_to_generic(address); }

// Lane (g, c) gives row g, columns 2c and 2c + 1, and gets rows 2c and 2c + 1 of column g.
DEV u32 transpose8x8(u32 a) {
  u32 d;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0,%1;" : "=r"(d) : "r"(a));
  return d;
}

// `top` and `bottom` are rows g and g + 8 of the sum, at columns 2c and 2c + 1.
#define SUMS "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
#if __CUDA_ARCH__ >= 800
DEV u32 half2_of(float low, float high) {
  u32 d;
  asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}
DEV void mma_f16(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
               : SUMS : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
DEV void mma_bf16(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
               : SUMS : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#else
DEV void mma_f16_k8(float (&top)[2], float (&bottom)[2], u32 a0, u32 a1, u32 b0) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
               : SUMS : "r"(a0), "r"(a1), "r"(b0));
}
#endif
