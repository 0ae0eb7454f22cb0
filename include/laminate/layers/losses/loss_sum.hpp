#pragma once

#include <laminate/layers/basic/scale.hpp>
#include <laminate/layers/losses/loss.hpp>
#include <set>
#include <string>
#include <vector>

namespace laminate {

/// One term of a LossSum.
template <Loss L>
struct LossTerm {
  static_assert(!detail::HasTerms<L>, "a LossSum cannot be a term of another: list all the terms in one");

  std::string name;
  L loss;
  double weight;

  LossTerm(std::string own_name, L function, double factor = 1)
      : name(std::move(own_name)), loss(std::move(function)), weight(factor) {
    detail::require_non_negative(message("the weight of the loss ", name).c_str(), weight);
  }
};

namespace detail {

/// For `each` over one element: adds a term's rows to those of the whole loss.
struct CountTerm {
  Totals* totals;
  int index;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    totals->targets[0].rows += totals->targets[1 + index].rows;
  }
};

/// For `each` over one element: adds what a term has just scored to its own loss, and with its weight to the whole.
struct CloseTerm {
  Totals* totals;
  int index;
  double weight;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    totals->term_losses[index] += totals->open_term;
    totals->loss += weight * totals->open_term;
    totals->open_term = 0;
  }
};

}  // namespace detail

/// A weighted sum of losses, each a mean over its own rows and each reported by name. Its target is a tuple with an
/// item for each term. Given a tuple, as from a Parallel, each term scores its own item; given a tensor, all score
/// that.
template <Loss... Losses>
class LossSum : public detail::LossSumBase {
  static_assert(sizeof...(Losses) > 0 && sizeof...(Losses) <= detail::most_terms, "a LossSum has from 1 to 8 terms");

public:
  using Target = std::tuple<typename Losses::Target...>;

  explicit LossSum(LossTerm<Losses>... terms) : terms_(std::move(terms)...) {
    std::set<std::string> seen;
    for (const std::string& name : names()) require(seen.insert(name).second, "two losses are named ", name);
  }

  std::vector<std::string> names() const {
    return std::apply([](const auto&... terms) { return std::vector<std::string>{terms.name...}; }, terms_);
  }

  template <LayerContext C>
  void count(C& ctx, const TargetOf<C, Target>& targets, Index batch_rows) const {
    for_each_term([&](auto index) {
      const auto scope = ctx.in_term(index);
      detail::count_targets(ctx, std::get<index>(terms_).loss, std::get<index>(targets), batch_rows);
      ctx.each("count targets", 1, 1, detail::CountTerm{ctx.totals(), index});
    });
  }

  template <LayerContext C>
  TensorOf<C> score(C& ctx, const TensorOf<C>& prediction, const TargetOf<C, Target>& targets) const {
    TensorOf<C> gradient;
    for_each_term([&](auto index) {
      auto own = score_term<index>(ctx, prediction, std::get<index>(targets), prediction.rows());
      gradient = detail::add(ctx, std::move(gradient), std::move(own));
    });
    return gradient;
  }

  template <LayerContext C, Value... Heads>
    requires(sizeof...(Heads) == sizeof...(Losses))
  std::tuple<Heads...> score(C& ctx, std::tuple<Heads...> heads, const TargetOf<C, Target>& targets) const {
    for_each_term([&](auto index) {
      auto& head = std::get<index>(heads);
      head = score_term<index>(ctx, std::move(head), std::get<index>(targets), ctx.sequences().rows);
    });
    return heads;
  }

private:
  template <detail::Callable<std::integral_constant<int, 0>> Visit>
  static void for_each_term(const Visit& visit) {
    [&]<int... Is>(std::integer_sequence<int, Is...>) {
      (visit(std::integral_constant<int, Is>{}), ...);
    }(std::make_integer_sequence<int, sizeof...(Losses)>{});
  }

  /// Returns the term's gradient, with its weight, or nothing if the prediction needs none.
  template <int I, LayerContext C, Value Y, Value OwnTarget>
  Y score_term(C& ctx, Y prediction, const OwnTarget& target, Index rows) const {
    const auto& term = std::get<I>(terms_);
    const auto scope = ctx.in_term(I);
    const detail::Scored scored(term.loss, target, rows, 0);
    Y gradient = ctx.forward(scored, std::move(prediction)).saved.saved.value_or(Y{});
    ctx.each("loss", 1, 1, detail::CloseTerm{ctx.totals(), I, term.weight});
    for_each_tensor(gradient, [&](TensorOf<C>& own) {
      if (own && term.weight != 1) own = detail::scaled(ctx, own, {term.weight});
    });
    return gradient;
  }

  std::tuple<LossTerm<Losses>...> terms_;
};

}  // namespace laminate
