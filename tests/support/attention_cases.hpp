#pragma once
/// The attention operation alone, on random heads.

#include <laminate/laminate.hpp>
#include <map>

#include "support/values.hpp"

namespace laminate::test {

struct AttentionCase {
  Index sequences;
  Index length;
  int heads;
  int kv_heads;
  int head_dim = 64;
  Index window = 0;
  Index document = 0;  ///< the mean length of packed documents; 0 for none
  bool causal = true;
  bool padded = false;  ///< sequence i has 150 × i + 1 rows before its padding, if it is that long
  double dropout = 0;

  friend std::ostream& operator<<(std::ostream& out, const AttentionCase& c) {
    return out << c.sequences << 'x' << c.length << 'x' << c.heads << ':' << c.kv_heads << 'x' << c.head_dim
               << ", window " << c.window << ", documents of " << c.document << (c.causal ? "" : ", bidirectional")
               << (c.padded ? ", padded" : "") << ", dropout " << c.dropout;
  }
};

/// A case's inputs, and its results in double from the CPU.
class AttentionProblem {
public:
  explicit AttentionProblem(const AttentionCase& task);

  /// The output, and then the gradient of the queries, keys and values.
  template <class T>
  using Results = std::pair<std::vector<T>, std::vector<T>>;

  template <class T, class D>
  Results<T> run(D& device) const {
    constexpr std::size_t bytes = std::size_t{128} << 20;
    typename D::Operations ops(device, std::make_shared<detail::Arena>(device.memory().allocate("test", bytes), bytes));
    const auto staged = [&]<class Own>(const auto& matrix, Own /*element*/) {
      auto tensor = ops.template allocate<Own>(matrix.rows, matrix.cols);
      ops.copy_in(buffer(matrix), tensor.view());
      return tensor;
    };
    const auto fetched = [&](View<T> tensor) {
      std::vector<T> values(static_cast<std::size_t>(tensor.rows * tensor.stride));
      device.copy_bytes(values.data(), tensor.data, values.size() * sizeof(T));
      return values;
    };
    const auto starts = starts_.rows > 0 ? staged(starts_, Token{}) : Tensor<Token>{};
    detail::AttentionShape shape = shape_;
    shape.starts = starts.view().data;
    const auto lengths = lengths_.rows > 0 ? staged(lengths_, Token{}) : Tensor<Token>{};
    shape.lengths = lengths.view().data;
    const auto step = ops.template allocate<std::int64_t>(1, 1);
    ops.each("step", 1, 1, detail::Assign<std::int64_t>{step.view().data, 3});
    shape.dropout = detail::DropMask(dropout_, {RandomKey(1), step.view().data});
    const auto qkv = staged(qkv_, T{});
    const auto d_out = staged(d_out_, T{});
    const auto out = ops.template allocate<T>(shape.rows, d_out.cols());
    const auto d_qkv = ops.template allocate<T>(shape.rows, qkv.cols());
    const auto log_sums = ops.template allocate<RealOf<T>>(shape.heads, shape.rows);
    ops.template attention<T>(shape, qkv, out.view(), log_sums.view());
    ops.template attention_backward<T>(shape, {qkv, out, log_sums, d_out, d_qkv.view()});
    return {fetched(out.view()), fetched(d_qkv.view())};
  }

  /// The relative errors of "out", "dq", "dk" and "dv".
  std::map<std::string, double> errors(const Results<double>& actual) const;

  template <class T>
  std::map<std::string, double> errors(const Results<T>& actual) const {
    const auto widened = [](const std::vector<T>& values) {
      std::vector<double> wide(values.size());
      std::ranges::transform(values, wide.begin(), [](T value) { return convert<double>(value); });
      return wide;
    };
    return errors(Results<double>{widened(actual.first), widened(actual.second)});
  }

private:
  detail::AttentionShape shape_;
  double dropout_;
  HostMatrix<Token> starts_;
  HostMatrix<Token> lengths_;
  HostMatrix<bf16> qkv_;
  HostMatrix<bf16> d_out_;
  Results<double> exact_;
};

}  // namespace laminate::test
