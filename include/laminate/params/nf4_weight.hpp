#pragma once
/// A frozen matrix that the device holds in NF4, and dequantises for each use.

#include <algorithm>
#include <laminate/core/nf4.hpp>
#include <laminate/params/selector.hpp>
#include <laminate/runtime/device.hpp>

namespace laminate {

/// For make_model: which matrices are held in NF4. They never exist all at once in any wider type.
struct Nf4Weights {
  explicit Nf4Weights(Selector selector) : picked(std::move(selector)) {}

  /// Those of the matrices that it picks. Vectors stay as they are.
  std::vector<int> slots(const ParameterVisitor& declared) const {
    std::vector<int> all = picked.slots(declared.weights());
    std::erase_if(all, [&](int slot) { return declared.parameters()[static_cast<std::size_t>(slot)].is_vector(); });
    require(!all.empty(), "\"", picked.description(), "\" matches no matrix, and NF4 is only for those");
    for (const WeightInfo& weight : declared.weights()) {
      require(!declared.declaration(weight.declaration).is_table() ||
                  !std::binary_search(all.begin(), all.end(), weight.slot),
              weight.name, " is an embedding, which cannot be held in NF4");
    }
    return all;
  }

  Selector picked;
};

namespace detail {

/// Source: the values of a parameter in NF4. Each of its named weights is quantised by itself, in its own order.
template <Floating T>
struct Dequantised {
  using Element = T;
  const float* levels;
  const Index* origins;  ///< for each stored row, the number of its first element
  const float* scales;
  const std::uint8_t* codes;
  Index cols;

  template <int W>
  LAMINATE_HD Pack<RealOf<T>, W> operator()(Cell<W> at) const {
    const auto first = static_cast<std::uint64_t>(origins[at.row] + at.col);
    if (cols % W == 0) {  // the cell is whole bytes, of one block
      const auto bytes = read_aligned<Pack<std::uint8_t, W / 2>>(codes + first / 2);
      const float scale = scales[first / nf4_block];
      return lanes<W>([&](int i) -> RealOf<T> { return levels[nf4_nibble(bytes[i / 2], i)] * scale; });
    }
    return lanes<W>([&](int i) -> RealOf<T> {
      const auto own = static_cast<Index>(first) + i;
      return at.col + i < cols ? levels[nf4_nibble(codes[own / 2], own)] * scales[own / nf4_block] : 0;
    });
  }
};

/// For `each`. A thread takes several cells of a row, so that it has enough reads in flight.
template <Floating T>
struct Dequantise {
  static constexpr int cells = 4;
  Dequantised<T> source;
  View<T> out;
  Index across;  ///< threads for each row

  LAMINATE_HD void operator()(Index row, Index index) const {
    const auto cell = [&](int i) { return Cell<row_padding>{row, (index + i * across) * row_padding}; };
    Stored<T, row_padding> values[cells];
    LAMINATE_UNROLL
    for (int i = 0; i < cells; ++i) values[i] = narrow<T>(source(cell(cell(i).col < out.cols ? i : 0)));
    LAMINATE_UNROLL
    for (int i = 0; i < cells; ++i) {
      if (cell(i).col < out.cols) store_stored(out, cell(i), values[i]);
    }
  }
};

/// For `each` over the blocks of a named weight.
template <Floating T>
struct Quantise {
  View<const T> in;
  const Token* places;  ///< unless it is null, where in `in` each of the weight's rows lies
  Index size;
  float* scales;
  std::uint8_t* codes;

  LAMINATE_HD void operator()(Index /*row*/, Index block) const {
    float largest = 0;
    each_value(block, [&](Index /*element*/, float value) {
      // A NaN stays, so that the block's values are NaN too.
      if (largest == largest && !(std::fabs(value) <= largest))  // NOLINT(misc-redundant-expression)
        largest = std::fabs(value);
    });
    scales[block] = largest;
    const float factor = 1 / std::fmax(largest, 1e-38F);
    unsigned latest = 0;
    each_value(block, [&](Index element, float value) {
      latest = latest << 4U | nf4_code(value * factor);
      if (element % 2 == 1) codes[element / 2] = static_cast<std::uint8_t>(latest);
    });
  }

private:
  template <Callable<Index, float> Visit>
  LAMINATE_HD void each_value(Index block, const Visit& visit) const {
    Index row = block * nf4_block / in.cols;
    Index col = block * nf4_block % in.cols;
    LAMINATE_NO_UNROLL
    for (Index element = block * nf4_block; element < (block + 1) * nf4_block; ++element) {
      visit(element, element < size ? convert<float>(in(places != nullptr ? places[row] : row, col)) : 0);
      if (++col == in.cols) {
        col = 0;
        ++row;
      }
    }
  }
};

/// The device memory of such a parameter: the levels, its rows' origins, the scales and the codes.
class Nf4Weight {
public:
  /// Adds that memory to `layout`. Call `attach` once it is allocated.
  Nf4Weight(const Parameter& parameter, Layout& layout)
      : rows_(parameter.rows()), cols_(parameter.cols()), parts_(parameter.parts()) {
    if (parts_.empty()) parts_.push_back({"", rows_, std::identity{}});
    for (const Part& part : parts_) firsts_[part.place(0)] = std::exchange(size_, size_ + padded(part.size));
    offset_ = layout.add_bytes(round_up(codes_offset() + static_cast<std::size_t>(size_ / 2), memory_alignment));
  }

  template <Device D>
  void attach(const D& device, const Layout& layout) {
    memory_ = layout.tensor<std::uint8_t>(offset_, 1, 1).memory();
    if (device.plans_only()) return;
    std::vector<Index> origins(static_cast<std::size_t>(rows_));
    for (const Part& part : parts_) {
      const Index first = firsts_.at(part.place(0));
      for (Index row = 0; row < part.size; ++row)
        origins[static_cast<std::size_t>(part.place(row))] = first + row * cols_;
    }
    constexpr Levels levels = nf4_levels();
    device.copy_bytes(memory_.get(), &levels, sizeof levels);
    device.copy_bytes(memory_.get() + sizeof levels, origins.data(), origins.size() * sizeof(Index));
  }

  template <Floating T>
  Dequantised<T> source() const {
    return {reinterpret_cast<const float*>(memory_.get()),
            reinterpret_cast<const Index*>(memory_.get() + sizeof(Levels)), scales(0), codes(0), cols_};
  }

  /// The whole parameter, in the arena.
  template <Floating T, Operations Ops>
  Tensor<T> dequantise(Ops& ops) const {
    auto out = ops.template allocate<T>(rows_, cols_);
    const Index across = ceil_div(cols_, row_padding * Dequantise<T>::cells);
    ops.each("dequantise", rows_, across, Dequantise<T>{source<T>(), out.view(), across});
    return out;
  }

  /// Overwrites every part, from a tensor on the device that is shaped like the parameter.
  template <Device D, Floating T>
  void quantise(D& device, View<const T> values) const {
    for (const Part& part : parts_) {
      std::vector<Token> places(static_cast<std::size_t>(part.size));
      for (Index row = 0; Token& place : places) place = static_cast<Token>(part.place(row++));
      const Allocation table = device.memory().allocate("quantising a weight", tensor_bytes<Token>(part.size, 1));
      device.copy_bytes(table.get(), places.data(), places.size() * sizeof(Token));
      quantise(device, values, reinterpret_cast<const Token*>(table.get()), part.size, firsts_.at(part.place(0)));
    }
  }

  /// Overwrites one named weight, from a tensor on the device that has just its rows.
  template <Device D, Floating T>
  void quantise(D& device, const WeightInfo& weight, View<const T> values) const {
    quantise(device, values, nullptr, values.rows, first_of(weight));
  }

  template <Device D>
  Nf4Matrix get(const D& device, const WeightInfo& weight) const {
    Nf4Matrix matrix{weight.size()};
    device.copy_bytes(matrix.codes.data(), codes(first_of(weight)), matrix.codes.size());
    device.copy_bytes(matrix.scales.data(), scales(first_of(weight)), matrix.scales.size() * sizeof(float));
    return matrix;
  }

  template <Device D>
  void set(const D& device, const WeightInfo& weight, const Nf4Matrix& matrix) const {
    device.copy_bytes(codes(first_of(weight)), matrix.codes.data(), matrix.codes.size());
    device.copy_bytes(scales(first_of(weight)), matrix.scales.data(), matrix.scales.size() * sizeof(float));
  }

  /// Queues a copy of the same parameter of another model.
  template <Operations Ops>
  void copy_from(Ops& ops, const Nf4Weight& other) const {
    ops.transfer("copy weights", scales(0), other.scales(0),
                 static_cast<std::size_t>(size_ / nf4_block) * sizeof(float) + static_cast<std::size_t>(size_ / 2));
  }

private:
  using Levels = Pack<float, 16>;

  Index padded(Index rows) const { return round_up(rows * cols_, nf4_block); }
  Index first_of(const WeightInfo& weight) const { return weight.place ? firsts_.at(weight.place(0)) : 0; }

  std::size_t scales_offset() const { return sizeof(Levels) + static_cast<std::size_t>(rows_) * sizeof(Index); }
  std::size_t codes_offset() const {
    return scales_offset() + static_cast<std::size_t>(size_ / nf4_block) * sizeof(float);
  }

  float* scales(Index first) const {
    return reinterpret_cast<float*>(memory_.get() + scales_offset()) + first / nf4_block;
  }
  std::uint8_t* codes(Index first) const {
    return reinterpret_cast<std::uint8_t*>(memory_.get() + codes_offset()) + first / 2;
  }

  /// It waits for the device, so that the caller may free `values`.
  template <Device D, Floating T>
  void quantise(D& device, View<const T> values, const Token* places, Index rows, Index first) const {
    bare_operations(device).each("quantise", 1, padded(rows) / nf4_block,
                                 Quantise<T>{values, places, rows * cols_, scales(first), codes(first)});
    device.synchronize();
  }

  Index rows_, cols_;
  std::vector<Part> parts_;
  std::map<Index, Index> firsts_;  // by the stored row that a part starts with: the number of its first element
  Index size_ = 0;                 // in elements, with each part filled up to whole blocks
  std::size_t offset_ = 0;
  Allocation memory_;
};

}  // namespace detail
}  // namespace laminate
