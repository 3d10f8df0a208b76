#include "support/buffer.h"

#include <cstring>
#include <type_traits>

namespace complexnorm::test {
namespace {

constexpr unsigned char kNaNByte = 0xff;
constexpr int64_t kGap = 3;  // odd, so that rows and planes start at every alignment

}  // namespace

Buffer::Buffer(Shape shape, Format format)
    : geometry_{shape.outer,  shape.channels,     shape.inner,
                format.dtype, format.interleaved, !shape.has_gaps} {
  const int64_t plane = shape.inner * geometry_.step(), gap = shape.has_gaps ? kGap : 0;
  channel_stride_ = plane + (shape.inner < kShortPlane ? 0 : gap);
  outer_stride_ = shape.channels * channel_stride_ + gap;
  if (shape.outer == 0) return;
  const int64_t scalars =
      (shape.outer - 1) * outer_stride_ + (shape.channels - 1) * channel_stride_ + plane;
  re_.assign(scalars * size_of(format.dtype), kNaNByte);
  if (!format.interleaved) im_ = re_;
}

View Buffer::view() {
  if (re_.empty()) return {};
  unsigned char* im = geometry_.interleaved ? re_.data() + size_of(geometry_.dtype) : im_.data();
  return {re_.data(), im, outer_stride_, channel_stride_};
}

template <class Visit>
void Buffer::for_each_scalar(Visit visit) {
  const View all = view();
  with_stored_type(geometry_.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for (int64_t row = 0; row < geometry_.outer; ++row) {
      for (int64_t c = 0; c < geometry_.channels; ++c) {
        for (int64_t i = 0; i < geometry_.inner; ++i) {
          const int64_t at = row * outer_stride_ + c * channel_stride_ + i * geometry_.step();
          visit(static_cast<Stored*>(all.re)[at]);
          visit(static_cast<Stored*>(all.im)[at]);
        }
      }
    }
  });
}

void Buffer::write(const double* values) {
  for_each_scalar([&](auto& x) { x = round_to<std::decay_t<decltype(x)>>(*values++); });
}

Values Buffer::read() {
  Values values(2 * geometry_.channels * geometry_.samples_per_cell());
  double* next = values.data();
  for_each_scalar([&](auto x) { *next++ = to_double(x); });
  return values;
}

bool Buffer::has_clean_gaps() const {
  if (geometry_.dense_rows) return true;
  Buffer erased = *this;
  erased.for_each_scalar([](auto& x) { std::memset(&x, kNaNByte, sizeof x); });
  const std::vector<unsigned char> clean(re_.size(), kNaNByte);
  return erased.re_ == clean && (geometry_.interleaved || erased.im_ == clean);
}

}  // namespace complexnorm::test
