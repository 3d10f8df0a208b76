#pragma once

// Marks code that host, device and every instruction set share. Forced inlining is a matter of
// correctness: a copy emitted for AVX-512 could otherwise be the one that the linker keeps.
#ifdef __CUDACC__
#define CN_INLINE __host__ __device__ __forceinline__
#else
#define CN_INLINE inline __attribute__((always_inline))
#endif
