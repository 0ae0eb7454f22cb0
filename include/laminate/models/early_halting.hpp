#pragma once

#include <laminate/models/generate.hpp>
#include <laminate/models/looped_experts.hpp>

namespace laminate {

struct HaltedText {
  std::vector<Token> tokens;
  std::vector<Index> depths;  ///< how many passes each took
};

/// What `generate` gives for a LoopedExperts, but each token's loop stops as soon as its head halts.
template <AnyModel M>
  requires std::derived_from<typename M::NetType, LoopedExperts>
HaltedText generate_halting(M& model, std::vector<Token> prompt, const GenerateOptions& options = {}) {
  require(options.cache != true, "generate_halting has no key/value cache, since each token has a depth of its own");
  using Ctx = typename M::Ctx;
  using R = typename M::Real;
  const LoopedExperts& net = model.net();
  const auto& loop = net.layer<2>();
  const auto& head = net.layer<4>();
  HaltedText result;
  HostMatrix<R> logits(1, head.out());

  // A dry run makes every pass, so a run that stops early has the memory that it needs.
  auto& engine = detail::engine_of(model);
  const auto think = [&](detail::Driver<typename M::DeviceType, typename M::Policy>& run, detail::BatchOf<Ctx>& batch) {
    Ctx& ctx = run.context();
    engine.begin_without_loss(run, Ctx::Mode::infer, batch);
    const auto embedded = ctx.forward(net.layer<0>(), batch.inputs.front().tokens).output;
    const auto injected = loop.inject(ctx, ctx.forward(net.layer<1>(), embedded).output);
    TensorOf<Ctx> state;
    detail::Halting<R> rule{static_cast<R>(head.threshold)};
    for (Index n = 0; n < loop.default_depth(); ++n) {
      const auto pass = ctx.in_pass({n, loop.default_depth()});
      state = loop.advance(ctx, injected, state).output;
      const auto last = ctx.forward(net.layer<3>(), state.slice_rows(state.rows() - 1, 1)).output;
      R halting = 0;
      ctx.copy_out(View<const R>(head.halting_logits(ctx, last)), buffer(&halting, 1, 1));
      if (!ctx.pass().last() && (ctx.dry_run() || !rule.halts(halting))) continue;
      ctx.copy_out(View<const typename M::Element>(head.project(ctx, last)), buffer(logits));
      if (!ctx.dry_run()) result.depths.push_back(n + 1);
      break;
    }
  };
  detail::Logits<R> summarised(model.device(), 1, logits.cols);
  const auto next_logits = [&](const detail::Contexts& contexts) {
    engine.run_once(detail::batch_buffers<Ctx>(detail::as_sequence(contexts.front()), Nothing{}, {}), think);
    summarised.set_row(0, logits.values.data(), options.temperature);
    return summarised;
  };
  result.tokens = detail::continue_texts({std::move(prompt)}, options, next_logits).front();
  return result;
}

}  // namespace laminate
