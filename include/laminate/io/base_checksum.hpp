#pragma once
/// The checksum by which a checkpoint knows the frozen weights that it leaves out. docs/formats.md defines it.

#include <laminate/io/checksum.hpp>
#include <laminate/train/model_core.hpp>

namespace laminate::detail {

/// For `each` over the rows of a source. The values are rounded to bf16, so that all precisions agree.
template <Source S>
struct HashRows {
  S source;
  Index cols;
  std::uint64_t* hashes;

  LAMINATE_HD void operator()(Index row, Index /*col*/) const {
    std::uint64_t hash = 0;
    for (Cell<row_padding> at{row, 0}; at.col < cols; at.col += row_padding) {
      const auto values = without_padding(source(at), at, cols);
      const auto pairs = narrow<bf16>(lanes<row_padding>([&](int i) { return static_cast<float>(values[i]); }));
      hash =
          hash_on(hash_on(hash, pairs[0] | std::uint64_t{pairs[1]} << 32U), pairs[2] | std::uint64_t{pairs[3]} << 32U);
    }
    hashes[row] = hash;
  }
};

/// Of the weights that are `in_base`, or nothing if there are none. It waits for the device.
template <Device D, PrecisionPolicy P>
std::optional<std::uint64_t> base_checksum(const ModelCore<D, P>& model) {
  using Master = typename P::Master;
  const Weights<P>& weights = model.weights();
  Index most_rows = 0;
  for (int slot = 0; slot < weights.size(); ++slot)
    most_rows = std::max(most_rows, weights[slot].in_base ? weights[slot].parameter.rows() : 0);
  if (most_rows == 0) return std::nullopt;

  const Allocation memory = model.device().host_visible(static_cast<std::size_t>(most_rows) * sizeof(std::uint64_t));
  auto* const hashes = reinterpret_cast<std::uint64_t*>(memory.get());
  auto ops = model.operations();
  std::uint64_t sum = 0;
  for (int hashed = -1; const WeightInfo& weight : weights.infos()) {
    if (!weights[weight.slot].in_base || !weight.tied_to.empty()) continue;
    const Parameter& parameter = weights[weight.slot].parameter;
    const auto hash_rows = [&]<Source S>(const S& source) {
      ops.each("hash rows", parameter.rows(), 1, HashRows<S>{source, parameter.cols(), hashes});
      model.device().synchronize();
    };
    std::uint64_t hash = hash_bytes(0, std::as_bytes(std::span(weight.name)));
    if (parameter.is_vector() || weight.fold > 1) {
      const auto values = converted<bf16>(model.get(weight.name));
      sum += hash_bytes(hash, std::as_bytes(std::span(values)));
      continue;
    }
    if (const auto& nf4 = weights.handle(weight.slot).nf4; std::exchange(hashed, weight.slot) != weight.slot)
      nf4 ? hash_rows(nf4->template source<Master>()) : hash_rows(Read<Master>{weights.master(weight.slot)});
    for (Index row = 0; row < weight.shape[0]; ++row)
      hash = hash_on(hash, hashes[weight.place ? weight.place(row) : row]);
    sum += hash;
  }
  return sum;
}

}  // namespace laminate::detail
