#pragma once

// Marks code that host, device and every instruction set share. Forced inlining is a matter of
// correctness: a copy emitted for AVX-512 could otherwise be the one that the linker keeps.
// Under GCC's -fno-weak each file keeps its own copies, so nothing needs to be forced.
#ifdef __CUDACC__
#define CN_INLINE __host__ __device__ __forceinline__
#elif defined(__GXX_WEAK__) && !__GXX_WEAK__
#define CN_INLINE inline
#else
#define CN_INLINE inline __attribute__((always_inline))
#endif

// For a lambda that is the body of an inner loop. In spite of [[gnu::flatten]], GCC leaves some of
// these as calls, and the loop's sums and coefficients then live in memory. An unoptimised
// build would only take longer for it.
#ifdef __OPTIMIZE__
#define CN_INLINE_LAMBDA __attribute__((always_inline))
#else
#define CN_INLINE_LAMBDA
#endif
