/* What translated PTX needs. These are macros because modules are built without optimisation, for speed. */
#include <float.h>
#include <math.h>
#include <stdint.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64; typedef __uint128_t u128;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64; typedef __int128_t s128;
typedef float f32; typedef double f64;

typedef union { u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64; } Register;
#define BITS(value) ((Register){.u64 = (u64)(value)})

/* .ftz: a float32 denormal counts as zero. */
#define FLUSH(x) ({ f32 flushed = (x); fabsf(flushed) < FLT_MIN ? flushed * 0 : flushed; })
/* Arithmetic on a GPU keeps no NaN's payload. */
#define SET_f32(to, x) { to.f32 = (x); if (to.f32 != to.f32) to.u32 = 0x7fffffff; }
#define SET_f64(to, x) { to.f64 = (x); if (to.f64 != to.f64) to.u64 = 0xfff8000000000000; }
/* The rough float64 reciprocals read and write only the upper word. */
#define UPPER(x) (BITS((Register){.f64 = (x)}.u64 >> 32 << 32).f64)
/* A GPU faults on a misaligned access. */
#define ALIGNED(address, size) ({ u64 at = (address); if (at & (size - 1)) __builtin_trap(); at; })

/* The driver sees every access that may be to global memory. */
enum { ld, st, atom };
void (*on_access)(u64 address, int bytes, int kind);
#define GLOBAL(address, size, kind) ({ u64 seen = ALIGNED(address, size); on_access(seen, size, kind); seen; })
