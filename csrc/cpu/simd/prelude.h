// Include this before switching the target. Whatever the standard library defines is then compiled
// for the baseline, and is safe for the linker to share with the rest of the program.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define CN_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define CN_BEGIN_TARGET(features) \
  CN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CN_END_TARGET CN_PRAGMA(clang attribute pop)
#else
#define CN_BEGIN_TARGET(features) CN_PRAGMA(GCC push_options) CN_PRAGMA(GCC target(features))
#define CN_END_TARGET CN_PRAGMA(GCC pop_options)
#endif
