#pragma once
/// Grouped-query attention by itself, on standard normal data.

#include "../common/harness.hpp"
#include "check.hpp"

namespace laminate::bench {

/// Defined in attention.cu.
void add_cuda_attention_cases();

struct AttentionPart {
  const char* name;
  bool forward;
  bool backward;
};

inline detail::AttentionShape attention_shape(Index batch, Index length, int heads, int kv_heads, int head_dim) {
  return {.rows = batch * length, .length = length, .heads = heads, .kv_heads = kv_heads, .head_dim = head_dim};
}

template <Floating T, Device D>
class AttentionStep {
public:
  AttentionStep(D& device, const detail::AttentionShape& shape, AttentionPart part)
      : device_(device),
        shape_(shape),
        part_(part),
        qkv_(random_tensor<T>(device, shape.rows, shape.value_col(shape.kv_heads), 1)),
        out_(data_tensor<T>(device, shape.rows, shape.key_col(0))),
        log_sums_(data_tensor<RealOf<T>>(device, shape.heads, shape.rows)),
        d_out_(part.backward ? random_tensor<T>(device, shape.rows, out_.cols(), 2) : Tensor<T>{}),
        d_qkv_(part.backward ? data_tensor<T>(device, shape.rows, qkv_.cols()) : Tensor<T>{}),
        ops_(device, scratch()) {
    if (!part.forward) forward(ops_);
  }

  void run() {
    ops_.graphs().run(replay_, [&] {
      if (part_.forward) forward(ops_);
      if (part_.backward) backward(ops_);
    });
  }

  /// Runs twice first: a replay must not depend on what the last one left in scratch.
  void check() {
    run();
    run();
    const AttentionCheck<T, D> results(device_, shape_, tensors());
    results.forward();
    if (part_.backward) results.backward();
  }

  /// Masked scores do not count. Backward has five GEMMs to forward's two, since it forms the scores again.
  double flops() const {
    const auto gemm =
        static_cast<double>(shape_.rows * (shape_.causal ? shape_.length + 1 : 2 * shape_.length) * shape_.key_col(0));
    return gemm * ((part_.forward ? 2 : 0) + (part_.backward ? 5 : 0));
  }

private:
  using Ops = typename D::Operations;

  detail::AttentionGradient<T> tensors() const { return {qkv_, out_, log_sums_, d_out_, d_qkv_.view()}; }
  void forward(Ops& ops) const { ops.template attention<T>(shape_, qkv_, out_.view(), log_sums_.view()); }
  void backward(Ops& ops) const { ops.template attention_backward<T>(shape_, tensors()); }

  std::shared_ptr<detail::Arena> scratch() const {
    Ops dry_run(device_, std::make_shared<detail::Arena>());
    forward(dry_run);
    if (part_.backward) backward(dry_run);
    const std::size_t bytes = dry_run.arena().high_water();
    return std::make_shared<detail::Arena>(device_.memory().allocate("attention's scratch", bytes), bytes);
  }

  D& device_;
  detail::AttentionShape shape_;
  AttentionPart part_;
  Tensor<T> qkv_;
  Tensor<T> out_;
  Tensor<RealOf<T>> log_sums_;
  Tensor<T> d_out_;
  Tensor<T> d_qkv_;
  Ops ops_;
  detail::Recording replay_;
};

template <Floating T, Device D>
void add_attention_cases(const std::string& variant, const typename D::Options& options,
                         const detail::AttentionShape& shape, int steps) {
  for (const AttentionPart part :
       {AttentionPart{"forward", true, false}, {"backward", false, true}, {"both", true, true}}) {
    const auto name =
        message("attention/", variant, '/', shape.rows / shape.length, 'x', shape.length, 'x', shape.heads, ':',
                shape.kv_heads, 'x', shape.head_dim, shape.causal ? "" : "-encoder", '/', part.name);
    add_case(name, steps, [=](benchmark::State& state) {
      Bench<D> bench(options);
      AttentionStep<T, D> step(bench.device, shape, part);
      step.check();
      const double ms = measure(state, bench, [&] { step.run(); });
      state.counters["tflops"] = step.flops() / ms / 1e9;
    });
  }
}

}  // namespace laminate::bench
