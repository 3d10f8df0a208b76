// A layer with its data, and the results that it should give.
#pragma once

#include <cstdint>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "core/jobs.h"

namespace complexnorm::test {

using Values = std::vector<double>;
using Results = std::map<std::string, Values>;

// A large eps keeps every channel well conditioned, even one of two samples.
constexpr double kEps = 0.125, kMomentum = 0.25;

struct Shape {
  int64_t outer, channels, inner;
  bool has_gaps = false;  // between rows, and between planes where a view may have them
};

struct Format {
  DType dtype = DType::kFloat32;
  bool interleaved = true;
};

enum class Activation { kNone, kRelu, kLeakyRelu, kPrelu };

struct Gradients {
  bool input = true, weight = true, bias = true, slope = true;
};

struct Settings {
  Activation activation = Activation::kNone;
  bool in_place = false;
  Mode mode = {};
  bool affine = true;
  Gradients wanted = {};  // of those that exist
};

constexpr Mode kGlobalStatistics{/*batch_statistics=*/false};

std::vector<Format> all_formats();

// Samples are indexed [outer][channel][inner][part], and are exact in the format's dtype.
struct Problem {
  Problem(Shape shape, Format format, Settings settings);

  Shape shape;
  Format format;
  Settings settings;
  Values input, grad_output;
  Values weight, bias, slope;  // the identity where the layer has none
  Values running_mean, running_cov;
  Results truth;
};

std::ostream& operator<<(std::ostream& out, const Problem& problem);

// Describes the first result that is missing or too far from the truth. Empty if there is none.
std::string first_error(const Problem& problem, const Results& results);

bool have_same_bits(const Results& a, const Results& b);

}  // namespace complexnorm::test
