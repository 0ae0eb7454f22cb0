#pragma once

#include <laminate/models/sampling.hpp>
#include <laminate/train/model.hpp>
#include <laminate/train/programs.hpp>

namespace laminate::detail {

/// Gives the next logits of several texts from a key/value cache and the recurrent layers' states. A text is prefilled
/// by itself, so nothing is padded. Each later token of all texts is one pass, which on CUDA is one graph.
template <Device D, PrecisionPolicy P>
class CachedDecoding {
  using Ctx = Context<D, P>;
  using Run = Driver<D, P>;
  using R = typename P::Real;

public:
  /// Runs the net, whose output is wanted unless the pass is a prefill.
  using Net = FunctionRef<TensorOf<Ctx>(Ctx&, Tensor<Token>, Ending<Ctx>)>;

  /// No context will be longer than `longest`.
  CachedDecoding(ModelCore<D, P>& model, Net net, Index texts, Index longest, double temperature)
      : model_(model),
        net_(net),
        longest_(longest),
        temperature_(static_cast<R>(temperature)),
        tokens_(texts, 1),
        positions_(texts, 1) {}

  /// They hold until the next call.
  Logits<R> next_logits(const Contexts& contexts) {
    const auto length = static_cast<Index>(std::ranges::max(contexts, {}, std::ranges::size).size());
    // Doubling keeps the memory near what is used, and the repeated prefills cheap.
    if (length > cache_.length()) start(std::min(longest_, length + std::max(length, least_room)));
    for (Index text = 0; const std::span<const Token> context : contexts) {
      const Index position = std::max<Index>(std::ssize(context) - 1, 0);
      // A context that has not grown has lost its first token, which changes all that follows.
      const bool continues = position == positions_(text, 0) + 1 && !cache_.has_expired(position);
      if (position > 0 && !continues) prefill(text, context.first(context.size() - 1));
      tokens_(text, 0) = context.empty() ? 0 : context.back();
      positions_(text++, 0) = static_cast<Token>(position);
    }
    return decode();
  }

private:
  static constexpr Index least_room = 256;

  using Passes = Programs<Nothing>;

  /// Makes an empty cache for texts of up to this length.
  void start(Index length) {
    const Index texts = tokens_.rows;
    programs_.clear();
    cache_ = {texts, length};
    std::ranges::fill(positions_.values, -1);
    Layout states;
    const Index width = model_.weights().state_width();
    states.add<R>(texts, width);
    if (width > 0) {
      states.allocate(model_.device().memory(), "the recurrent layers' states");
      states_ = states.tensor<R>(0, texts, width);
      model_.operations().map("clear states", texts, width, Constant<R>{0}, Store(states_.view()));
    }
    program();
    model_.make_room(cache_.bytes());
    cache_.allocate(model_.device().memory());
  }

  void prefill(Index text, std::span<const Token> tokens) {
    model_.run_once(batch_buffers<Ctx>(as_sequence(tokens), Nothing{}, {}), [&](Run& run, BatchOf<Ctx>& batch) {
      cache_.begin(text);
      forward(run, batch, {{}, states_ ? states_.slice_rows(text, 1) : states_}, {.wanted = false});
    });
  }

  BatchBuffers<Ctx> decoding_batch() const {
    return batch_buffers<Ctx>(tokens_, Nothing{}, {.positions = buffer(positions_)});
  }

  void decoding_pass(Run& run, BatchOf<Ctx>& batch) {
    cache_.begin(std::nullopt);
    Carried<R> carried{{}, states_};
    if (states_) {
      carried.initial = run.ops().template allocate<R>(states_.rows(), states_.cols());
      run.ops().map("carry state", states_.rows(), states_.cols(), Read<R>{states_}, Store(carried.initial.view()));
    }
    const TensorOf<Ctx> logits = forward(run, batch, std::move(carried), {});
    require(logits.rows() == tokens_.rows, "with a key/value cache, the net must return a row for each token");
    using T = typename P::Compute;
    if (!logits_.values()) logits_ = {model_.device(), logits.rows(), logits.cols()};
    run.ops().map("copy logits", logits.rows(), logits.cols(), Read<T>{logits}, Store(logits_.values()));
    run.ops().each("summarise logits", logits.rows(), logits_.chunks_in_row(),
                   SummariseLogits<T>{logits, logits_.chunks(0).data(), temperature_});
  }

  TensorOf<Ctx> forward(Run& run, BatchOf<Ctx>& batch, Carried<R> carried, Ending<Ctx> ending) {
    model_.begin_without_loss(run, Mode::infer, batch);
    run.use_cache(cache_, std::move(carried));
    return net_(run.context(), std::move(batch.inputs.front().tokens), std::move(ending));
  }

  typename Passes::Program& program() {
    return programs_.find({}, model_.revision(), [&](typename Passes::Program& own) {
      own.plan = model_.plan(decoding_batch(), [&](Run& run, BatchOf<Ctx>& batch) { decoding_pass(run, batch); });
    });
  }

  Logits<R> decode() {
    typename Passes::Program& own = program();
    Recording& recording = programs_.recording(own, model_.reserve(own.plan.working_bytes));
    model_.run(
        own.plan, decoding_batch(), [&](Run& run, BatchOf<Ctx>& batch) { decoding_pass(run, batch); }, &recording,
        [&](Run& /*run*/) { model_.device().synchronize(); });
    return logits_;
  }

  ModelCore<D, P>& model_;
  Net net_;
  Index longest_;
  R temperature_;
  Logits<R> logits_;
  HostMatrix<Token> tokens_;
  HostMatrix<Token> positions_;  // of the tokens that were decoded last; −1 while the cache has none of a text
  KvCache<typename P::Compute> cache_{0, 0};
  Tensor<R> states_;
  Passes programs_{{}};
};

}  // namespace laminate::detail
