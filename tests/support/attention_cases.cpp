#include "support/attention_cases.hpp"

namespace laminate::test {

AttentionProblem::AttentionProblem(const AttentionCase& task)
    : shape_{task.sequences * task.length,
             task.length,
             task.heads,
             task.kv_heads,
             task.head_dim,
             task.window,
             nullptr,
             task.causal},
      dropout_(task.dropout),
      starts_(task.document > 0 ? shape_.rows : 0, 1),
      lengths_(task.padded ? task.sequences : 0, 1),
      qkv_(random_matrix<bf16>(shape_.rows, shape_.value_col(task.kv_heads), 1)),
      d_out_(random_matrix<bf16>(shape_.rows, shape_.key_col(0), 2)) {
  require(task.head_dim % row_padding == 0, "the results would have padding");
  for (Index row = 1; row < starts_.rows; ++row) {
    const bool fresh = row % task.length == 0 || RandomKey(row).bits() % task.document == 0;
    starts_(row, 0) = fresh ? static_cast<Token>(row % task.length) : starts_(row - 1, 0);
  }
  for (Index i = 0; i < lengths_.rows; ++i) lengths_(i, 0) = static_cast<Token>(std::min(150 * i + 1, task.length));
  Cpu cpu({.poison = true});
  exact_ = run<double>(cpu);
}

std::map<std::string, double> AttentionProblem::errors(const Results<double>& actual) const {
  const auto error = [&](const std::vector<double>& found, const std::vector<double>& exact, Index first, Index end) {
    const Index width = std::ssize(exact) / shape_.rows;
    std::vector<double> ours;
    std::vector<double> theirs;
    for (Index i = 0; i < std::ssize(exact); ++i) {
      if (i % width < first || i % width >= end) continue;
      ours.push_back(found.at(i));
      theirs.push_back(exact[i]);
    }
    return relative_error(ours, theirs, 1e-2);
  };
  return {{"out", error(actual.first, exact_.first, 0, d_out_.cols)},
          {"dq", error(actual.second, exact_.second, 0, shape_.key_col(0))},
          {"dk", error(actual.second, exact_.second, shape_.key_col(0), shape_.value_col(0))},
          {"dv", error(actual.second, exact_.second, shape_.value_col(0), qkv_.cols)}};
}

}  // namespace laminate::test
