#pragma once

#include "support/problem.h"

namespace complexnorm::test {

// Fills in problem.truth. Where the activation is so near its kink that rounding could decide the
// side, it first sets problem.grad_output to zero.
void solve(Problem& problem);

}  // namespace complexnorm::test
