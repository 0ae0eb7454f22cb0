#pragma once

#include <laminate/layers/transformer/cached_attention.hpp>
#include <laminate/layers/transformer/output_gate.hpp>
#include <laminate/layers/transformer/pre_norm.hpp>
#include <laminate/layers/transformer/query_key_norm.hpp>
#include <laminate/ops/attention.hpp>

namespace laminate {

namespace detail {

/// Unless `head_dim` is given, the heads share the width.
inline Index head_size(Index head_dim, Index width, Index heads) {
  return head_dim == dynamic ? width / heads : head_dim;
}

}  // namespace detail

/// Grouped-query self-attention with rotary embedding, over the batch's sequences and documents.
/// Its weights are named q_proj, k_proj, v_proj and o_proj. The first three are stored as one matrix, with
/// each rotary pair's rows adjacent, so that one product forms and rotates them all.
/// Saves x, that product, the heads' outputs and one value for each row and head; with a `qk_norm`, also the queries
/// and keys from before it.
template <Index Width = dynamic, Index Heads = dynamic, Index KvHeads = Heads>
class Attention : public LayerBase<Width, Width> {
  static_assert(Heads == dynamic || KvHeads == dynamic || Heads % KvHeads == 0,
                "an Attention's key/value heads must divide its heads");

public:
  struct Options {
    Index width = Width;
    Index heads = Heads;
    Index kv_heads = KvHeads;  ///< if dynamic, as many as heads
    Index head_dim = dynamic;  ///< if dynamic, width / heads
    Index window = 0;          ///< how many tokens a query sees, itself included; 0 for all
    bool qkv_bias = false;
    bool out_bias = false;
    std::optional<Rotary> rotary = Rotary{};
    std::optional<Init> init{};
    std::optional<Init> out_init{};  ///< of o_proj, where that differs
    bool causal = true;              ///< if false, a query sees later tokens too, but not the padding
    double dropout = 0;              ///< of the probabilities, in training
    bool fused_names = false;        ///< q_proj, k_proj and v_proj are one weight, qkv_proj, as in Phi-3
    double scale = 0;                ///< multiplies the scores; 0 for 1 / √head_dim
    std::optional<QueryKeyNorm> qk_norm{};

    /// q_proj follows each head's query with as many logits, whose sigmoids scale the head's output.
    bool gated = false;
  };

  template <Floating T, detail::Movable X = detail::DenseOperand<T>>
  struct Saved {
    X x;
    Tensor<T> qkv;
    Tensor<T> mixed;
    Tensor<RealOf<T>> log_sums;
    detail::DropMask mask;
    Tensor<T> before_norms;
    X out_input;  ///< only its adapter's term, unless the heads are gated
  };

  Attention() : Attention(Options{}) {}

  explicit Attention(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width),
        shape_(shape_from(options)),
        dropout_(detail::checked_dropout(options.dropout)),
        rotary_(options.rotary),
        gain_(options.scale > 0 ? std::sqrt(options.scale / shape_.scale<double>()) : 1),
        qkv_(options.width, first_gate() + (options.gated ? shape_.key_col(0) : 0), options.qkv_bias, options.init,
             parts(options)),
        out_(shape_.key_col(0), options.width, options.out_bias, options.out_init ? options.out_init : options.init) {
    if (!options.qk_norm) return;
    norms_.emplace_back(*options.qk_norm, "q_norm", 0, shape_.heads, shape_.head_dim, place_from(0));
    norms_.emplace_back(*options.qk_norm, "k_norm", shape_.key_col(0), shape_.kv_heads, shape_.head_dim, place_from(0));
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.child("", qkv_);
    visitor.child("o_proj", out_);
    for (detail::HeadNorm& norm : norms_) norm.parameters(visitor);
  }

  template <LayerContext C>
  auto forward(C& ctx, detail::OperandOf<C> x, const Ending<C>& ending = {}) const {
    using T = typename C::Element;
    const Index rows = x.rows();
    Saved<T, detail::OperandOf<C>> saved;
    x = qkv_.for_forward(ctx, std::move(x));
    if (!norms_.empty() && ctx.saves()) saved.before_norms = ctx.tensor(rows, shape_.value_col(0));
    saved.qkv = queries_keys_values(ctx, x, saved.before_norms);
    saved.x = qkv_.keep(ctx, std::move(x));
    saved.mixed = ctx.tensor(rows, out_.weight.cols());
    saved.log_sums = ctx.template allocate<RealOf<T>>(shape_.heads, rows);
    saved.mask = ctx.dropout_mask(dropout_);
    attend(ctx, saved);
    const auto mixed = ctx.with_term(Form::abt, out_.weight, through_gate(ctx, saved.mixed, saved.qkv));
    saved.out_input = is_gated() ? out_.keep(ctx, mixed) : detail::with_term_of(mixed);
    auto y = out_.project(ctx, mixed, ending);
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element, detail::OperandOf<C>> saved, TensorOf<C> dy) const {
    auto gradient = back_to_opening(ctx, saved, std::move(dy));
    return qkv_.backward(ctx, std::move(saved.x), std::move(gradient));
  }

  const Projection& opening() const { return qkv_; }

  template <LayerContext C>
  detail::OperandOf<C> back_to_opening(C& ctx, Saved<typename C::Element, detail::OperandOf<C>>& saved,
                                       detail::OperandOf<C> dy) const {
    using T = typename C::Element;
    const Index rows = dy.rows();
    dy = out_.for_backward(ctx, std::move(dy), saved.out_input);
    const auto d_gated = out_.input_gradient(ctx, dy);
    out_.learn(ctx, is_gated() ? std::move(saved.out_input) : detail::with_term_of(saved.out_input, saved.mixed),
               std::move(dy));
    auto d_qkv = ctx.tensor(rows, saved.qkv.cols());
    const auto d_mixed = through_gate(ctx, d_gated, saved.qkv);
    const detail::AttentionGradient<T> tensors{without_gate(saved.qkv), saved.mixed, saved.log_sums, d_mixed,
                                               without_gate(d_qkv).view()};
    const bool normed = attend_backward(ctx, saved, tensors, d_qkv);
    if (is_gated()) {
      ctx.map("attention gate gradient", rows, d_gated.cols(), Read<T>{d_gated},
              detail::OutputGateGradient<T>{{}, {saved.mixed, saved.qkv}, d_qkv.view()});
    }
    saved.mixed = saved.qkv = {};
    for (std::size_t i = 0; i < norms_.size() && !normed; ++i) norms_[i].backward(ctx, saved.before_norms, d_qkv);
    saved.before_norms = {};
    return d_qkv;
  }

private:
  /// Returns whether it has gone back through the norms too.
  template <LayerContext C, Floating T>
  bool attend_backward(C& ctx, const Saved<T, detail::OperandOf<C>>& saved, const detail::AttentionGradient<T>& tensors,
                       const Tensor<T>& d_qkv) const {
    const detail::AttentionShape shape = shape_for(ctx, d_qkv.rows(), saved.mask);
    if constexpr (C::template may_share_heads<T>) {
      if (fuses_norms(ctx)) {
        back_through_norms(ctx, shape, tensors, normed_heads(ctx, d_qkv, -1, saved.before_norms));
        return true;
      }
    }
    uses_table() ? ctx.attention_backward(shape, tensors, rotation(ctx, d_qkv, -1))
                 : ctx.attention_backward(shape, tensors);
    return false;
  }

  /// The gate's logits follow the values.
  Index first_gate() const { return shape_.value_col(shape_.kv_heads); }
  bool is_gated() const { return qkv_.weight.rows() > first_gate(); }

  template <Floating T>
  Tensor<T> without_gate(const Tensor<T>& qkv) const {
    return qkv.slice_cols(0, first_gate());
  }

  template <LayerContext C>
  TensorOf<C> through_gate(C& ctx, const TensorOf<C>& heads, const TensorOf<C>& qkv) const {
    if (!is_gated()) return heads;
    auto gated = ctx.tensor(heads.rows(), heads.cols());
    ctx.map("attention gate", heads.rows(), heads.cols(), detail::GatedHeads<typename C::Element>{heads, qkv},
            Store(gated.view()));
    return gated;
  }

  static detail::AttentionShape shape_from(const Options& options) {
    const Index heads = checked_extent("the number of heads", Heads, options.heads);
    const Index kv_heads = checked_extent("the number of key/value heads", KvHeads,
                                          options.kv_heads == dynamic ? heads : options.kv_heads);
    require(heads % kv_heads == 0, kv_heads, " key/value heads do not divide ", heads, " heads");
    require(options.head_dim != dynamic || options.width % heads == 0, heads, " heads do not divide a width of ",
            options.width, "; give head_dim");
    const Index head_dim =
        checked_extent("head_dim", dynamic, detail::head_size(options.head_dim, options.width, heads));
    require(heads <= 1 << 14 && head_dim <= 1 << 14, heads, " heads of ", head_dim, " are too many or too wide");
    require(options.window >= 0, "the attention window must not be negative, but is ", options.window);
    if (options.rotary) options.rotary->check(head_dim);
    detail::require_non_negative("attention's scale", options.scale);
    require(head_dim % 2 == 0 || (options.scale == 0 && !options.qk_norm),
            "attention with a scale or a qk_norm needs an even head_dim, but it is ", head_dim);
    return {0,
            0,
            static_cast<int>(heads),
            static_cast<int>(kv_heads),
            static_cast<int>(head_dim),
            options.window,
            nullptr,
            options.causal};
  }

  /// Queries and keys are permuted alike within each head, which leaves their dot products as they were.
  std::function<Index(Index)> place_from(Index first) const {
    const Index head_dim = shape_.head_dim;
    const Index values = shape_.value_col(0);
    const Index half = rotary_ && rotary_->pairs == Rotary::Pairs::halves ? rotary_->turning(head_dim) / 2 : 0;
    return [=](Index own) {
      const Index row = first + own;
      const Index within = row % head_dim;
      return row < values && within < 2 * half ? row - within + within % half * 2 + within / half : row;
    };
  }

  std::vector<Part> parts(const Options& options) const {
    require(!options.fused_names || !options.gated, "a gated Attention cannot have fused_names");
    if (options.fused_names) return {{"qkv_proj", first_gate(), place_from(0)}};
    const auto query_or_gate = [query = place_from(0), size = Index{shape_.head_dim}, gate = first_gate()](Index row) {
      const Index own = row / (2 * size) * size + row % size;
      return row / size % 2 == 0 ? query(own) : gate + own;
    };
    const Index kv_rows = Index{shape_.kv_heads} * shape_.head_dim;
    return {options.gated ? Part{"q_proj", 2 * Index{shape_.key_col(0)}, query_or_gate}
                          : Part{"q_proj", shape_.key_col(0), place_from(0)},
            {"k_proj", kv_rows, place_from(shape_.key_col(0))},
            {"v_proj", kv_rows, place_from(shape_.value_col(0))}};
  }

  bool uses_table() const { return rotary_ || gain_ != 1; }

  /// Decoding has so few rows that the GEMM for those, and then a pass for the norms, is faster.
  template <LayerContext C>
  bool fuses_norms(const C& ctx) const {
    const bool decodes = ctx.kv_cache() != nullptr && ctx.kv_cache()->decodes();
    return !norms_.empty() && !norms_[0].options().all_heads && ctx.shares_heads(shape_.head_dim) && !decodes;
  }

  template <LayerContext C>
  detail::NormedHeads normed_heads(C& ctx, const Tensor<bf16>& out, int direction, const Tensor<bf16>& raw) const {
    const QueryKeyNorm& options = norms_[0].options();
    return {rotation(ctx, out, direction),
            {ctx.weight(norms_[0].weight()), ctx.weight(norms_[1].weight())},
            shape_.key_col(0),
            options.offset ? 1.0F : 0.0F,
            static_cast<float>(options.eps),
            raw.view()};
  }

  /// Projects, normalises and rotates. Unless `raw` is empty, it gets the queries and keys from before their norms.
  template <LayerContext C>
  TensorOf<C> queries_keys_values(C& ctx, const detail::OperandOf<C>& x, const TensorOf<C>& raw) const {
    const auto project = [&](std::string_view name, const auto& epilogue_for) {
      auto qkv = ctx.tensor(x.rows(), qkv_.weight.rows());
      qkv_.project(ctx, name, x, epilogue_for(qkv));
      return qkv;
    };
    if (uses_table() && norms_.empty())
      return project("linear + rotary", [&](const TensorOf<C>& out) { return rotation(ctx, out, 1); });
    if constexpr (C::template may_share_heads<typename C::Element>) {
      if (fuses_norms(ctx)) {
        return project("linear + head norms + rotary",
                       [&](const TensorOf<C>& out) { return detail::NormHeads{normed_heads(ctx, out, 1, raw)}; });
      }
    }
    auto qkv = qkv_.project(ctx, x);
    for (const detail::HeadNorm& norm : norms_) norm.forward(ctx, rotation(ctx, qkv, 1), raw.view());
    return qkv;
  }

  template <LayerContext C>
  void back_through_norms(C& ctx, const detail::AttentionShape& shape, const detail::AttentionGradient<bf16>& tensors,
                          const detail::NormedHeads& heads) const {
    const Index strips = ceil_div(shape.rows, detail::NormHeadsGradient::rows_in_strip);
    const auto of_queries = ctx.template allocate<float>(strips * shape.heads, shape.head_dim);
    const auto of_keys = ctx.template allocate<float>(strips * shape.kv_heads, shape.head_dim);
    ctx.attention_backward(shape, tensors, detail::NormHeadsGradient{heads, {of_queries.view(), of_keys.view()}});
    ctx.sink().add_column_sums(norms_[0].weight(), of_queries);
    ctx.sink().add_column_sums(norms_[1].weight(), of_keys);
  }

  template <LayerContext C>
  void attend(C& ctx, const Saved<typename C::Element, detail::OperandOf<C>>& saved) const {
    const detail::AttentionShape shape = shape_for(ctx, saved.qkv.rows(), saved.mask);
    const TensorOf<C> qkv = without_gate(saved.qkv);
    if (ctx.kv_cache() != nullptr && detail::attend_to_cache(ctx, shape, qkv, saved.mixed.view())) return;
    ctx.template attention<typename C::Element>(shape, qkv, saved.mixed.view(), saved.log_sums.view());
  }

  template <LayerContext C>
  detail::AttentionShape shape_for(const C& ctx, Index rows, const detail::DropMask& mask = {}) const {
    detail::require_continued_sequences(ctx.sequences(), rows, "Attention");
    detail::AttentionShape shape = shape_;
    shape.rows = rows;
    shape.length = ctx.sequences().length;
    shape.starts = ctx.sequences().starts.view().data;
    shape.lengths = ctx.sequences().lengths.view().data;
    shape.dropout = mask;
    return shape;
  }

  template <LayerContext C>
  detail::Rotate<typename C::Element> rotation(C& ctx, const TensorOf<C>& out, int direction) const {
    shape_for(ctx, out.rows());
    return {{},
            detail::rotary_table(ctx, rotary_.value_or(Rotary{.fraction = 0}), shape_.head_dim, gain_),
            out.view(),
            shape_.value_col(0),
            static_cast<typename C::Real>(direction)};
  }

  detail::AttentionShape shape_;
  double dropout_;
  std::optional<Rotary> rotary_;
  double gain_;  // The rotary table multiplies queries and keys by this, so the kernels' own scale stays 1 / √head_dim.
  Projection qkv_;
  Projection out_;
  std::vector<detail::HeadNorm> norms_;  // none, or the queries' and the keys'
};

template <Index Width, Index Heads, Index KvHeads>
inline constexpr bool detail::opens_with_projection<Attention<Width, Heads, KvHeads>> = true;

}  // namespace laminate
