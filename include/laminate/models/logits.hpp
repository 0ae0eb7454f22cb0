#pragma once
/// Logits as the host samples from them. With a summary of each chunk, it need read only the chunks that matter.

#include <algorithm>
#include <laminate/core/math.hpp>
#include <laminate/core/view.hpp>
#include <laminate/runtime/device.hpp>
#include <span>

namespace laminate::detail {

inline constexpr Index logit_chunk = 128;

template <std::floating_point R>
struct LogitChunk {
  R largest;
  R odds;  ///< the sum of its logits' odds against the largest; NaN if one of them is not finite
};

/// How much less likely a logit is than a larger one.
template <std::floating_point R>
LAMINATE_HD R odds_against(R logit, R larger, R temperature) {
  return logit == larger ? 1 : math::exp((logit - larger) / temperature);
}

/// For `each` over the rows and their chunks.
template <Floating T>
struct SummariseLogits {
  using R = RealOf<T>;
  View<const T> logits;
  LogitChunk<R>* chunks;
  R temperature;

  LAMINATE_HD void operator()(Index row, Index chunk) const {
    const T* own = &logits(row, chunk * logit_chunk);
    const auto count = static_cast<int>(math::min(logit_chunk, logits.cols - chunk * logit_chunk));
    LogitChunk<R> summary{convert<R>(own[0]), 0};
    for (int i = 0; i < count; ++i) summary.largest = math::max(summary.largest, convert<R>(own[i]));
    for (int i = 0; i < count; ++i) {
      const R logit = convert<R>(own[i]);
      summary.odds += math::is_finite(logit) ? odds_against(logit, summary.largest, temperature) : static_cast<R>(NAN);
    }
    chunks[row * ceil_div(logits.cols, logit_chunk) + chunk] = summary;
  }
};

/// A row for each text, in memory that both the device and the host can reach.
template <std::floating_point R>
class Logits {
public:
  Logits() = default;

  template <Device D>
  Logits(const D& device, Index rows, Index cols)
      : memory_(device.host_visible(
            static_cast<std::size_t>(rows * (padded_stride<R>(cols) + 2 * ceil_div(cols, logit_chunk))) * sizeof(R))),
        values_{reinterpret_cast<R*>(memory_.get()), rows, cols, padded_stride<R>(cols)} {}

  View<R> values() const { return values_; }
  Index chunks_in_row() const { return ceil_div(values_.cols, logit_chunk); }

  std::span<const R> row(Index index) const { return {&values_(index, 0), static_cast<std::size_t>(values_.cols)}; }
  std::span<LogitChunk<R>> chunks(Index row) const {
    auto* all = reinterpret_cast<LogitChunk<R>*>(values_.data + values_.rows * values_.stride);
    return {all + row * chunks_in_row(), static_cast<std::size_t>(chunks_in_row())};
  }

  /// Writes one row and its summary on the host.
  void set_row(Index index, const R* logits, double temperature) const {
    std::copy_n(logits, values_.cols, &values_(index, 0));
    const SummariseLogits<R> summarise{values_, chunks(0).data(), static_cast<R>(temperature)};
    for (Index chunk = 0; chunk < chunks_in_row(); ++chunk) summarise(index, chunk);
  }

private:
  Allocation memory_;
  View<R> values_;
};

}  // namespace laminate::detail
