#pragma once
/// Low-rank adapters (LoRA): a frozen W acts as W + s B A, and only A and B train. docs/adapters.md is the manual.

#include <cmath>
#include <laminate/params/parameter.hpp>
#include <optional>

namespace laminate {

struct LoraOptions {
  static constexpr Index most_rank = 4096;

  Index rank = 8;
  std::optional<double> alpha{};  ///< by default, the rank
  double dropout = 0;             ///< of the adapter's input, in training
  bool rank_stabilised = false;   ///< rsLoRA: s is alpha / √rank, in place of alpha / rank

  double alpha_or_rank() const { return alpha.value_or(static_cast<double>(rank)); }

  /// s
  double scale() const {
    const auto own = static_cast<double>(rank);
    return alpha_or_rank() / (rank_stabilised ? std::sqrt(own) : own);
  }

  void check() const {
    require(rank >= 1 && rank <= most_rank, "an adapter's rank must be from 1 to ", most_rank, ", but is ", rank);
    require(alpha_or_rank() > 0 && alpha_or_rank() < 1e30, "an adapter's alpha must be positive, but is ",
            alpha_or_rank());
    require(dropout >= 0 && dropout < 1, "an adapter's dropout must be at least 0 and below 1, but is ", dropout);
  }

  /// Whether the same A and B give the same results outside training.
  bool acts_like(const LoraOptions& other) const { return rank == other.rank && scale() == other.scale(); }
};

namespace detail {

/// The module that a weight belongs to, in PyTorch's sense: "0.q_proj" for "0.q_proj.weight".
inline std::string module_of(const std::string& weight) {
  const std::size_t dot = weight.rfind('.');
  return dot == std::string::npos ? "" : weight.substr(0, dot);
}

/// What peft calls the A or the B of a weight's adapter.
inline std::string factor_name(const std::string& weight, char factor, bool is_table) {
  const std::string prefix =
      weight == "weight" || weight.ends_with(".weight") ? weight.substr(0, weight.rfind("weight")) : weight + '.';
  return is_table ? message(prefix, "lora_embedding_", factor) : message(prefix, "lora_", factor, ".weight");
}

/// The adapters of one parameter: a pair for each of its named weights that was picked. Their As lie one below another
/// in one parameter of the model, and so do their Bs.
struct Adapter {
  Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  LoraOptions options;
  std::vector<std::string> weights;
  bool is_table = false;  ///< of an embedding, whose A is [rank, vocabulary] and whose B is [width, rank]
  Parameter a;            ///< [weights × rank, in]
  Parameter b;            ///< [the weights' rows, rank]
};

}  // namespace detail
}  // namespace laminate
