#pragma once
/// Checks a few rows of attention's results against the formulas, in double on the host.

#include <laminate/laminate.hpp>
#include <numeric>
#include <span>
#include <vector>

namespace laminate::bench {

/// Looks at the last sequence, and at the last key/value head with its queries, so that little is copied.
template <Floating T, Device D>
class AttentionCheck {
public:
  AttentionCheck(D& device, const detail::AttentionShape& shape, const detail::AttentionGradient<T>& io)
      : device_(device),
        shape_(shape),
        io_(io),
        kv_head_(shape.kv_heads - 1),
        first_head_(kv_head_ * shape.group()),
        q_(queries_of(io.qkv)),
        k_(head_of(io.qkv, shape.key_col(kv_head_))),
        v_(head_of(io.qkv, shape.value_col(kv_head_))),
        out_(queries_of(io.out)) {}

  void forward() const {
    for (const Index query : samples()) {
      const int head = head_for(query);
      const Row p = probabilities(query, head);
      Row want = zeros();
      for (Index key = 0; key < keys_seen(query); ++key) add(want, p[key], row(v_, key));
      compare("the output", query, row(out_, query, head), want);
    }
  }

  /// A key's gradient involves many queries' softmax, so it relies on the output and the log sums.
  void backward() const {
    const auto d_out = queries_of(io_.d_out);
    const auto dq = queries_of(io_.d_qkv);
    const auto dk = head_of(io_.d_qkv, shape_.key_col(kv_head_));
    const auto dv = head_of(io_.d_qkv, shape_.value_col(kv_head_));
    const auto log_sums = last_log_sums();
    const auto score_gradient = [&](double p, Index query, int head, Index key) {
      const auto dy = row(d_out, query, head);
      return p * (dot(dy, row(v_, key)) - dot(dy, row(out_, query, head))) * shape_.scale<double>();
    };
    for (const Index at : samples()) {
      const Row p = probabilities(at, head_for(at));
      Row want_dq = zeros();
      for (Index key = 0; key < keys_seen(at); ++key)
        add(want_dq, score_gradient(p[key], at, head_for(at), key), row(k_, key));
      compare("dq", at, row(dq, at, head_for(at)), want_dq);

      Row want_dk = zeros();
      Row want_dv = zeros();
      for (Index query = shape_.causal ? at : 0; query < shape_.length; ++query) {
        for (int head = 0; head < shape_.group(); ++head) {
          const double weight = std::exp(score(query, head, at) - log_sums(head, query));
          add(want_dk, score_gradient(weight, query, head, at), row(q_, query, head));
          add(want_dv, weight, row(d_out, query, head));
        }
      }
      compare("dk", at, row(dk, at), want_dk);
      compare("dv", at, row(dv, at), want_dv);
    }
  }

private:
  using Row = std::vector<double>;
  using Values = std::span<const float>;
  using Block = HostMatrix<float>;

  Index first_row() const { return shape_.rows - shape_.length; }
  std::array<Index, 3> samples() const { return {shape_.length / 16 + 2, shape_.length / 2 + 1, shape_.length - 1}; }
  int head_for(Index query) const { return static_cast<int>(query % shape_.group()); }
  Index keys_seen(Index query) const { return shape_.causal ? query + 1 : shape_.length; }
  Row zeros() const { return Row(shape_.head_dim); }

  /// The device gathers the block straight into host memory, which leaves peak_bytes alone.
  template <Floating From>
  Block fetch(View<const From> from, Index top, Index rows, Index left, Index cols) const {
    Block block(rows, cols);
    const Allocation staging = device_.host_visible(block.values.size() * sizeof(float));
    auto* values = reinterpret_cast<float*>(staging.get());
    detail::bare_operations(device_).each(
        "gather", rows, cols,
        detail::CopyElement<From, float>{buffer(from.slice_rows(top, rows).slice_cols(left, cols)),
                                         buffer(values, rows, cols)});
    device_.synchronize();
    std::copy_n(values, block.values.size(), block.values.begin());
    return block;
  }

  Block last_log_sums() const {
    if constexpr (requires { device_.options().attention; }) {
      // cuDNN packs them as [sequences, heads, length].
      if (device_.options().attention == decltype(device_.options().attention)::cudnn) {
        const View<const float> packed{io_.log_sums.data, shape_.rows / shape_.length * shape_.heads, shape_.length,
                                       shape_.length};
        return fetch(packed, packed.rows - shape_.group(), shape_.group(), 0, shape_.length);
      }
    }
    return fetch(io_.log_sums, first_head_, shape_.group(), first_row(), shape_.length);
  }

  Block head_of(View<const T> tensor, Index col) const {
    return fetch(tensor, first_row(), shape_.length, col, shape_.head_dim);
  }

  Block queries_of(View<const T> tensor) const {
    return fetch(tensor, first_row(), shape_.length, shape_.query_col(first_head_), shape_.query_col(shape_.group()));
  }

  /// `head` counts within the group.
  Values row(const Block& block, Index index, int head = 0) const {
    return {&block(index, shape_.query_col(head)), static_cast<std::size_t>(shape_.head_dim)};
  }

  static double dot(Values a, Values b) {
    return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{}, std::multiplies<double>{});
  }

  static void add(Row& sum, double weight, Values values) {
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += weight * values[i];
  }

  double score(Index query, int head, Index key) const {
    return dot(row(q_, query, head), row(k_, key)) * shape_.scale<double>();
  }

  /// The scores of standard normal data are far too small to overflow.
  Row probabilities(Index query, int head) const {
    Row p(keys_seen(query));
    for (Index key = 0; key < keys_seen(query); ++key) p[key] = std::exp(score(query, head, key));
    const double total = std::reduce(p.begin(), p.end());
    for (double& value : p) value /= total;
    return p;
  }

  void compare(const char* what, Index index, Values found, const Row& want) const {
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
      error += (found[i] - want[i]) * (found[i] - want[i]);
      size += want[i] * want[i];
    }
    const double relative = std::sqrt(error / size);
    const double in_fp32 = D::uses_host_memory ? 1e-4 : 4e-3;  // a GPU rounds the operands to TF32
    require(relative < (ElementTraits<T>::is_narrow ? 3e-2 : in_fp32), "the result is wrong: ", what,
            " has a relative error of ", relative, " in row ", first_row() + index);
  }

  D& device_;
  detail::AttentionShape shape_;
  detail::AttentionGradient<T> io_;
  int kv_head_;
  int first_head_;
  Block q_, k_, v_, out_;
};

}  // namespace laminate::bench
