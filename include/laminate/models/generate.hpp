#pragma once
/// Samples from a language model: any net from tokens to logits.

#include <laminate/models/cached_decoding.hpp>

namespace laminate {

namespace detail {

/// Runs each context whole. Its last row counts.
template <AnyModel M>
Logits<typename M::Real> last_logits(M& model, const Contexts& contexts, double temperature) {
  Logits<typename M::Real> last;
  for (Index text = 0; text < std::ssize(contexts); ++text) {
    const std::span<const Token> context = contexts[static_cast<std::size_t>(text)];
    if (context.empty()) continue;
    const auto all = model.predict(as_sequence(context));
    if (!last.values()) last = {model.device(), std::ssize(contexts), all.cols};
    last.set_row(text, &all(all.rows - 1, 0), temperature);
  }
  return last;
}

}  // namespace detail

/// The tokens that a language model adds to each of `prompts`. With a cache they are all decoded together.
template <AnyModel M>
std::vector<std::vector<Token>> generate_each(M& model, std::vector<std::vector<Token>> prompts,
                                              const GenerateOptions& options = {}) {
  using Ctx = typename M::Ctx;
  if (!options.cache.value_or(detail::suits_kv_cache<typename M::NetType>)) {
    return detail::continue_texts(std::move(prompts), options, [&](const detail::Contexts& contexts) {
      return detail::last_logits(model, contexts, options.temperature);
    });
  }
  detail::check_generation(prompts, options);
  const auto net = [&](Ctx& ctx, Tensor<Token> tokens, Ending<Ctx> ending) {
    return detail::flatten(ctx, ctx.forward(model.net(), std::move(tokens), std::move(ending)).output).front();
  };
  const Index given = std::ssize(*std::ranges::max_element(prompts, {}, std::ranges::size));
  const Index longest = given + std::min(options.tokens, options.context_length - given);
  detail::CachedDecoding<typename M::DeviceType, typename M::Policy> decoding(
      detail::engine_of(model), net, std::ssize(prompts), longest, options.temperature);
  return detail::continue_texts(std::move(prompts), options,
                                [&](const detail::Contexts& contexts) { return decoding.next_logits(contexts); });
}

/// The same for one prompt.
template <AnyModel M>
std::vector<Token> generate(M& model, std::vector<Token> prompt, const GenerateOptions& options = {}) {
  return generate_each(model, {std::move(prompt)}, options).front();
}

}  // namespace laminate
