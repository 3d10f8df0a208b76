// The layer in float64, sharing no algebra with the kernels: it takes two passes for the moments,
// and goes through eigenvectors where they use closed forms.
#include "support/truth.h"

#include <cmath>

namespace complexnorm::test {
namespace {

struct Column {
  double a = 0, b = 0;

  Column operator+(Column v) const { return {a + v.a, b + v.b}; }
  Column operator-(Column v) const { return {a - v.a, b - v.b}; }
  Column operator*(double s) const { return {a * s, b * s}; }
};

struct Matrix {
  double a = 0, b = 0, c = 0, d = 0;

  Matrix t() const { return {a, c, b, d}; }
  Matrix operator+(Matrix m) const { return {a + m.a, b + m.b, c + m.c, d + m.d}; }
  Matrix operator*(double s) const { return {a * s, b * s, c * s, d * s}; }
  Column operator*(Column v) const { return {a * v.a + b * v.b, c * v.a + d * v.b}; }
  Matrix operator*(Matrix m) const {
    return {a * m.a + b * m.c, a * m.b + b * m.d, c * m.a + d * m.c, c * m.b + d * m.d};
  }
};

Matrix product(Column u, Column v) { return {u.a * v.a, u.a * v.b, u.b * v.a, u.b * v.b}; }

Column column_at(const Values& v, int64_t i) { return {v[2 * i], v[2 * i + 1]}; }
Matrix matrix_at(const Values& v, int64_t i) {
  return {v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]};
}

void put(Values& values, int64_t i, Column v) {
  values[2 * i] = v.a;
  values[2 * i + 1] = v.b;
}
void append(Values& values, Column v) { values.insert(values.end(), {v.a, v.b}); }
void append(Values& values, Matrix m) { values.insert(values.end(), {m.a, m.b, m.c, m.d}); }

// (V + eps I)^(-1/2), from the rotation that makes V diagonal.
class InverseRoot {
 public:
  explicit InverseRoot(Matrix v) {
    const double angle = std::atan2(2 * v.b, v.a - v.d) / 2;
    q_ = {std::cos(angle), -std::sin(angle), std::sin(angle), std::cos(angle)};
    const Matrix eigenvalues = q_.t() * v * q_;
    roots_ = {std::sqrt(eigenvalues.a + kEps), std::sqrt(eigenvalues.d + kEps)};
  }

  Matrix value() const { return q_ * Matrix{1 / roots_.a, 0, 0, 1 / roots_.b} * q_.t(); }

  // The Daleckii-Krein formula: scale by the divided differences of 1 / sqrt in the eigenbasis.
  Matrix pull_back(Matrix gradient) const {
    const auto slope = [](double r, double s) { return -1 / (r * s * (r + s)); };
    const auto [r, s] = roots_;
    const Matrix g = q_.t() * ((gradient + gradient.t()) * 0.5) * q_;
    const Matrix scaled{g.a * slope(r, r), g.b * slope(r, s), g.c * slope(s, r), g.d * slope(s, s)};
    return q_ * scaled * q_.t();
  }

 private:
  Matrix q_;
  Column roots_;
};

class Channel {
 public:
  Channel(Problem& problem, int64_t channel)
      : problem_(problem), truth_(problem.truth), mode_(problem.settings.mode), c_(channel) {
    const Shape& shape = problem.shape;
    for (int64_t row = 0; row < shape.outer; ++row) {
      for (int64_t i = 0; i < shape.inner; ++i) {
        samples_.push_back((row * shape.channels + channel) * shape.inner + i);
      }
    }
    count_ = samples_.size();
  }

  void solve() {
    const Matrix covariance = mode_.batch_statistics ? measure_batch() : read_running();
    const double unbias = mode_.batch_statistics ? count_ / (count_ - mode_.correction) : 1;
    const InverseRoot root(covariance * unbias);
    Values& statistics = truth_["statistics"];
    statistics.push_back(mode_.batch_statistics ? count_ : 0);
    append(statistics, mean_);
    append(statistics, covariance);
    append(statistics, root.value());
    update_running(covariance);
    backward(root, forward(root.value()));
  }

 private:
  Matrix masked(Matrix m) const {
    return mode_.statistic == Statistic::kWhiten ? m : Matrix{m.a, 0, 0, m.d};
  }
  Column centred(int64_t i) const { return column_at(problem_.input, i) - mean_; }

  Matrix measure_batch() {
    Column sum;
    for (const int64_t i : samples_) sum = sum + column_at(problem_.input, i);
    mean_ = sum * (1 / count_);
    Matrix scatter;
    for (const int64_t i : samples_) scatter = scatter + product(centred(i), centred(i));
    return masked(scatter) * (1 / count_);
  }

  Matrix read_running() {
    mean_ = column_at(problem_.running_mean, c_);
    return masked(matrix_at(problem_.running_cov, c_));
  }

  void update_running(Matrix covariance) {
    const double share = mode_.batch_statistics ? kMomentum : 0;
    append(truth_["running_mean"],
           column_at(problem_.running_mean, c_) * (1 - share) + mean_ * share);
    append(truth_["running_cov"], matrix_at(problem_.running_cov, c_) * (1 - share) +
                                      covariance * (share * count_ / (count_ - 1)));
  }

  // Returns each sample's gradient before the activation.
  std::vector<Column> forward(Matrix whitening) {
    const Matrix gain = matrix_at(problem_.weight, c_) * whitening;
    const double slope = problem_.slope[c_];
    double grad_slope = 0;
    const auto activate = [&](double& y, double& given) {
      if (slope != 1 && std::abs(y) < 1e-3) given = 0;
      if (y > 0) return given;
      grad_slope += given * y;
      y *= slope;
      return given * slope;
    };
    Values &output = truth_["output"], &g = problem_.grad_output;
    std::vector<Column> gradients;
    for (const int64_t i : samples_) {
      Column y = gain * centred(i) + column_at(problem_.bias, c_);
      gradients.push_back({activate(y.a, g[2 * i]), activate(y.b, g[2 * i + 1])});
      put(output, i, y);
    }
    truth_["grad_slope"].push_back(grad_slope);
    return gradients;
  }

  void backward(const InverseRoot& root, const std::vector<Column>& gradients) {
    Column sum;
    Matrix products;
    for (size_t k = 0; k < samples_.size(); ++k) {
      sum = sum + gradients[k];
      products = products + product(gradients[k], centred(samples_[k]));
    }
    append(truth_["grad_bias"], sum);
    append(truth_["grad_weight"], products * root.value());

    const Matrix w = matrix_at(problem_.weight, c_), gain = (w * root.value()).t();
    const double in_batch = mode_.batch_statistics;
    const Column through_mean = gain * sum * (in_batch / count_);
    const Matrix through_covariance =
        masked(root.pull_back(w.t() * products)) * (in_batch * 2 / (count_ - mode_.correction));
    Values& grad_input = truth_["grad_input"];
    for (size_t k = 0; k < samples_.size(); ++k) {
      const int64_t i = samples_[k];
      put(grad_input, i, gain * gradients[k] - through_mean + through_covariance * centred(i));
    }
  }

  Problem& problem_;
  Results& truth_;
  Mode mode_;
  int64_t c_;
  std::vector<int64_t> samples_;
  double count_;
  Column mean_;
};

}  // namespace

void solve(Problem& problem) {
  Results& truth = problem.truth;
  truth["output"] = truth["grad_input"] = Values(problem.input.size());
  for (int64_t c = 0; c < problem.shape.channels; ++c) Channel(problem, c).solve();
  const Gradients& wanted = problem.settings.wanted;
  if (!wanted.input) truth.erase("grad_input");
  if (!wanted.weight) truth.erase("grad_weight");
  if (!wanted.bias) truth.erase("grad_bias");
  if (!wanted.slope) truth.erase("grad_slope");
}

}  // namespace complexnorm::test
