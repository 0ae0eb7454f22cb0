#pragma once

#include <algorithm>
#include <laminate/params/table.hpp>
#include <laminate/runtime/device.hpp>
#include <map>
#include <vector>

namespace laminate::detail {

/// For `each`: copies the rows of `from` to `to`. Either side may be indexed through a table.
template <Floating T>
struct CopyRows {
  View<T> from;
  View<T> to;
  const Token* from_rows;
  const Token* to_rows;

  LAMINATE_HD void operator()(Index row, Index col) const {
    to(to_rows != nullptr ? to_rows[row] : row, col) = from(from_rows != nullptr ? from_rows[row] : row, col);
  }
};

/// A fused parameter stores several named weights with their rows interleaved or permuted. This sorts its rows in
/// place, so that each part is a plain matrix and they lie one below another, and later puts them back.
template <std::floating_point R>
class PartSorter {
public:
  /// Adds to `layout` the scratch and the index tables for unfrozen parameters. Call `fill` once it is allocated.
  PartSorter(const ParameterTable& table, Layout& layout) {
    Index most = 0;
    for (int slot = 0; slot < table.size(); ++slot) {
      const Parameter& parameter = table[slot].parameter;
      if (parameter.parts().empty() || !table[slot].learns()) continue;
      orders_[slot] = layout.add<Token>(1, rows_of(parameter));
      most = std::max(most,
                      parameter.is_vector() ? parameter.cols() : parameter.rows() * std::min(parameter.cols(), band));
    }
    scratch_ = layout.add<R>(1, most);
  }

  template <Operations Ops>
  void fill(Ops& ops, const ParameterTable& table, const Layout& layout) {
    layout_ = layout;
    for (const auto& [slot, offset] : orders_) {
      const std::vector<Token> order = order_of(table[slot].parameter);
      ops.copy_in(buffer(order, 1, std::ssize(order)), layout.tensor<Token>(offset, 1, std::ssize(order)).view());
    }
  }

  /// Sorts a tensor that is shaped like the parameter, or with `back` undoes that.
  template <Operations Ops, Floating T>
  void sort(Ops& ops, const Parameter& parameter, int slot, View<T> stored, bool back) const {
    const Token* order = layout_.tensor<Token>(orders_.at(slot), 1, 1).view().data;
    const View<T> all = parameter.is_vector() ? View<T>{stored.data, stored.cols, 1, 1} : stored;
    for (Index first = 0; first < all.cols; first += band) {
      const Index cols = std::min(band, all.cols - first);
      const View<T> own{all.data + first, all.rows, cols, all.stride};
      const View<T> scratch{layout_.tensor<T>(scratch_, 1, 1).view().data, all.rows, cols, cols};
      ops.each("sort parts", all.rows, cols, CopyRows<T>{own, scratch, back ? nullptr : order, back ? order : nullptr});
      ops.each("sort parts", all.rows, cols, CopyRows<T>{scratch, own, nullptr, nullptr});
    }
  }

  /// A part of a sorted tensor, which starts at this row, or in a vector at this element.
  template <Floating T>
  static View<T> part_of(View<T> sorted, const WeightInfo& part, Index first) {
    const Index size = part.shape[0];
    return part.shape.size() == 1 ? View<T>{sorted.data + first, 1, size, size} : sorted.slice_rows(first, size);
  }

private:
  static constexpr Index band = 256;  // the columns that pass through the scratch at once

  static Index rows_of(const Parameter& parameter) {
    return parameter.is_vector() ? parameter.cols() : parameter.rows();
  }

  /// The parts' stored rows, and then any that belong to no part.
  static std::vector<Token> order_of(const Parameter& parameter) {
    std::vector<Token> order;
    std::vector<bool> taken(rows_of(parameter));
    for (const Part& part : parameter.parts()) {
      for (Index i = 0; i < part.size; ++i) {
        const Index row = part.place ? part.place(i) : i;
        require(!taken.at(row), "the part ", part.name, " shares row ", row, " of its parameter with another");
        taken[row] = true;
        order.push_back(static_cast<Token>(row));
      }
    }
    for (Token row = 0; row < std::ssize(taken); ++row) {
      if (!taken[row]) order.push_back(row);
    }
    return order;
  }

  Layout layout_;
  std::map<int, std::size_t> orders_;  // by slot: the offset of a table, with the stored row of each sorted one
  std::size_t scratch_ = 0;
};

}  // namespace laminate::detail
