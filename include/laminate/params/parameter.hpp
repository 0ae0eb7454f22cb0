#pragma once
/// How a layer declares its weights.

#include <functional>
#include <laminate/core/extent.hpp>
#include <laminate/core/view.hpp>
#include <laminate/params/init.hpp>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace laminate {

/// One of several named tensors that a parameter stores together, so that one GEMM serves them all.
struct Part {
  std::string name;
  Index size;                         ///< its rows; for a vector, its elements
  std::function<Index(Index)> place;  ///< where in the parameter each of them is stored
};

/// A layer's weight. It holds a shape and no values: those belong to the Model, and the context finds them.
/// A default-made parameter is absent, like the bias of a layer without one.
class Parameter {
public:
  Parameter() = default;

  // Building a net copies its layers many times over, and these would be inlined at each.
  [[gnu::noinline]] Parameter(const Parameter&) = default;
  [[gnu::noinline]] Parameter(Parameter&&) = default;
  [[gnu::noinline]] Parameter& operator=(const Parameter&) = default;
  [[gnu::noinline]] Parameter& operator=(Parameter&&) = default;
  [[gnu::noinline]] ~Parameter() = default;

  static Parameter matrix(Index rows, Index cols, Init init, std::vector<Part> parts = {}) {
    return {rows, cols, false, init, std::move(parts)};
  }

  /// Stored as one row.
  static Parameter vector(Index size, Init init, std::vector<Part> parts = {}) {
    return {1, size, true, init, std::move(parts)};
  }

  /// A vector that its layer updates by itself, through ctx.statistic, such as a running mean. It is saved and loaded
  /// as any weight is, but has no gradient.
  static Parameter statistic(Index size, Init init) {
    Parameter result = vector(size, init);
    result.is_statistic_ = true;
    return result;
  }

  /// A matrix whose rows are looked up, as an embedding's are. That decides the shape of its adapter, and lets a narrow
  /// one be folded.
  static Parameter table(Index rows, Index cols, Init init) {
    Parameter result = matrix(rows, cols, init);
    result.is_table_ = true;
    return result;
  }

  /// A matrix of shape[0] rows, which weight files hold in this shape.
  static Parameter tensor(const std::vector<Index>& shape, Init init) {
    require(shape.size() >= 2, "Parameter::tensor needs at least two dimensions");
    Index cols = 1;
    for (const Index extent : std::span(shape).subspan(1)) {
      require(extent > 0 && extent <= INT32_MAX / cols, "a parameter cannot have a dimension of ", extent);
      cols *= extent;
    }
    Parameter result = matrix(shape.front(), cols, init);
    result.file_shape_ = shape;
    return result;
  }

  explicit operator bool() const { return rows_ != 0; }
  Index rows() const { return rows_; }
  Index cols() const { return cols_; }
  bool is_vector() const { return is_vector_; }
  bool is_statistic() const { return is_statistic_; }
  bool is_table() const { return is_table_; }
  Index fold() const { return fold_; }  ///< above 1 only in the model's own copy: see folded.hpp
  const std::vector<Index>& file_shape() const { return file_shape_; }
  Init init() const { return init_; }
  const std::vector<Part>& parts() const { return parts_; }

  /// Its number in the model. Tied parameters share one.
  int slot() const {
    require(slot_ >= 0, "a parameter of [", rows_, ", ", cols_,
            "] is used, but its layer's parameters() does not add it");
    return slot_;
  }

  /// Its number among the net's declarations, in which each of several tied parameters has its own.
  int declaration() const { return declaration_; }

private:
  friend class ParameterVisitor;

  Parameter(Index rows, Index cols, bool is_vector, Init init, std::vector<Part> parts)
      : rows_(rows), cols_(cols), is_vector_(is_vector), init_(init), parts_(std::move(parts)) {
    require(rows > 0 && cols > 0, "a parameter cannot be [", rows, ", ", cols, "]");
  }

  /// As the model stores it.
  Parameter stored() const {
    Parameter result = *this;
    if (is_table_ && cols_ < row_padding && rows_ >= 1024 && init_.kind != Init::Kind::identity) {
      result.fold_ = 64;
      result.rows_ = ceil_div(rows_, result.fold_);
      result.cols_ *= result.fold_;
    }
    return result;
  }

  Index rows_ = 0;
  Index cols_ = 0;
  Index fold_ = 1;
  bool is_vector_ = false;
  bool is_statistic_ = false;
  bool is_table_ = false;
  Init init_;
  std::vector<Part> parts_;
  std::vector<Index> file_shape_;  // empty unless it is made by `tensor`
  int slot_ = -1;
  int declaration_ = -1;
};

/// Values that a layer carries from one piece of a sequence to the next. Like a Parameter, it holds only a size.
class CarriedState {
public:
  explicit CarriedState(Index width) : width_(checked_extent("a carried state's width", dynamic, width)) {}

  Index width() const { return width_; }

  /// Its first column in the model's state.
  Index offset() const {
    require(offset_ >= 0, "a carried state of width ", width_,
            " is used, but its layer's parameters() does not add it");
    return offset_;
  }

private:
  friend class ParameterVisitor;

  Index width_;
  Index offset_ = -1;
};

}  // namespace laminate
