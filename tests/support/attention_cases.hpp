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

  friend std::ostream& operator<<(std::ostream& out, const AttentionCase& c) {
    return out << c.sequences << 'x' << c.length << 'x' << c.heads << ':' << c.kv_heads << 'x' << c.head_dim
               << ", window " << c.window << ", documents of " << c.document;
  }
};

/// "out", "dq", "dk" and "dv".
using AttentionResult = std::map<std::string, std::vector<double>>;

template <class T, class D>
AttentionResult attend(D& device, const AttentionCase& task) {
  constexpr std::size_t bytes = std::size_t{128} << 20;
  typename D::Operations ops(device, std::make_shared<detail::Arena>(device.memory().allocate("test", bytes), bytes));
  const auto staged = [&]<class Own>(const auto& matrix, Own /*element*/) {
    auto tensor = ops.template allocate<Own>(matrix.rows, matrix.cols);
    ops.copy_in(buffer(matrix), tensor.view());
    return tensor;
  };
  const Index rows = task.sequences * task.length;
  HostMatrix<Token> starts(rows, 1);
  for (Index row = 1; row < rows && task.document > 0; ++row) {
    const bool fresh = row % task.length == 0 || RandomKey(row).bits() % task.document == 0;
    starts(row, 0) = fresh ? static_cast<Token>(row % task.length) : starts(row - 1, 0);
  }
  const auto documents = task.document > 0 ? staged(starts, Token{}) : Tensor<Token>{};
  const detail::AttentionShape shape{rows,          task.length, task.heads,           task.kv_heads,
                                     task.head_dim, task.window, documents.view().data};
  const auto qkv = staged(random_matrix(rows, shape.value_col(task.kv_heads), 1), T{});
  const auto d_out = staged(random_matrix(rows, shape.key_col(0), 2), T{});
  const auto out = ops.template allocate<T>(rows, d_out.cols());
  const auto d_qkv = ops.template allocate<T>(rows, qkv.cols());
  const auto log_sums = ops.template allocate<RealOf<T>>(task.heads, rows);
  ops.template attention<T>(shape, qkv, out.view(), log_sums.view());
  ops.template attention_backward<T>(shape, {qkv, out, log_sums, d_out, d_qkv.view()});

  const auto fetched = [&](View<const T> tensor, Index col, Index end) {
    HostMatrix<double> values(rows, end - col);
    std::vector<T> all(static_cast<std::size_t>(rows * tensor.stride));
    device.copy_bytes(all.data(), tensor.data, all.size() * sizeof(T));
    detail::copy_on_host(Buffer<const T>{all.data() + col, rows, end - col, tensor.stride}, buffer(values));
    return values.values;
  };
  return {{"out", fetched(out, 0, out.cols())},
          {"dq", fetched(d_qkv, 0, shape.key_col(0))},
          {"dk", fetched(d_qkv, shape.key_col(0), shape.value_col(0))},
          {"dv", fetched(d_qkv, shape.value_col(0), qkv.cols())}};
}

/// In double, on the CPU.
AttentionResult exact_attention(const AttentionCase& task);

}  // namespace laminate::test
