#pragma once
/// Gives a model adapters, and merges them into its weights.

#include <laminate/layers/lora.hpp>
#include <laminate/train/model_core.hpp>

namespace laminate::detail {

/// By declaration, the named matrices that a selector picks. Adapters are not among them.
inline std::map<int, std::vector<WeightInfo>> adaptable(const ParameterTable& table, const Selector& selector) {
  std::map<int, std::vector<WeightInfo>> picked;
  for (const WeightInfo& weight : table.infos()) {
    if (weight.shape.size() == 1 || table[weight.slot].is_adapter || !selector.matches(weight)) continue;
    if (const auto known = table.adapters().find(weight.declaration); known != table.adapters().end()) {
      const std::string& other = known->second->weights.front();
      throw Error(other == weight.name ? message(other, " already has an adapter")
                                       : message(weight.name, " is stored with ", other,
                                                 ", which already has an adapter: pick them in one call"));
    }
    picked[weight.declaration].push_back(weight);
  }
  require(!picked.empty(), "\"", selector.description(), "\" matches no matrix to adapt",
          table.infos().empty() ? "" : "; names look like " + table.infos().back().name);
  return picked;
}

/// Gives each entry of `picked` an adapter with its options. If they do not fit, nothing changes.
template <Device D, PrecisionPolicy P>
void add_adapters(ModelCore<D, P>& model, const std::vector<std::pair<std::vector<WeightInfo>, LoraOptions>>& picked) {
  Weights<P>& weights = model.weights();
  weights.settle();
  ParameterVisitor declared = weights.declared();
  Layout layout;
  std::map<int, std::shared_ptr<Lora<typename D::Operations, P>>> added;
  for (const auto& [own, options] : picked) {
    const int declaration = own.front().declaration;
    added[declaration] = std::make_shared<Lora<typename D::Operations, P>>(declared.declaration(declaration), own,
                                                                           options, declared, layout);
  }
  const int first = weights.size();
  std::size_t bytes = layout.bytes();
  for (const Parameter& p : std::span(declared.parameters()).subspan(static_cast<std::size_t>(first)))
    bytes += Weights<P>::dense_bytes(p);
  model.make_room(bytes);
  weights.add(model.device(), declared, layout, "the model with its adapters");
  weights.initialise(model.device(), model.seed(), first);
  for (int slot = 0; slot < first && weights.adapters().empty(); ++slot)
    weights[slot].frozen = weights[slot].in_base = true;
  for (int slot = first; slot < weights.size(); ++slot) weights[slot].is_adapter = true;
  auto ops = model.operations();
  for (const auto& [declaration, lora] : added) {
    lora->attach(ops, layout);
    weights.add_adapter(declaration, lora);
  }
  model.revise();
}

template <Device D, PrecisionPolicy P>
void adapt(ModelCore<D, P>& model, const Selector& selector, const LoraOptions& options) {
  options.check();
  std::vector<std::pair<std::vector<WeightInfo>, LoraOptions>> picked;
  for (auto& entry : adaptable(model.weights(), selector)) picked.emplace_back(std::move(entry.second), options);
  add_adapters(model, picked);
}

/// Gives a model the adapters that another of the same net has, in the same slots.
template <Device D, PrecisionPolicy P>
void adapt_like(ModelCore<D, P>& model, const ParameterTable& other) {
  std::map<int, const Adapter*> by_slot;
  for (const auto& entry : other.adapters()) by_slot[entry.second->a.slot()] = entry.second.get();
  std::vector<std::pair<std::vector<WeightInfo>, LoraOptions>> picked;
  for (const auto& [slot, adapter] : by_slot) {
    picked.push_back({{}, adapter->options});
    for (const std::string& name : adapter->weights) picked.back().first.push_back(other.find(name));
  }
  if (!picked.empty()) add_adapters(model, picked);
}

/// A weight's values, with s B A added if it has an adapter. The sum is rounded once.
template <Device D, PrecisionPolicy P>
std::vector<typename P::Master> merged_values(const ModelCore<D, P>& model, const WeightInfo& weight) {
  using R = typename P::Real;
  auto values = model.get(weight.name);
  const Adapter* adapter = model.weights().adapter_of(weight);
  if (adapter == nullptr) return values;
  const auto factor = [&](char which) {
    return converted<R>(model.get(factor_name(weight.name, which, adapter->is_table)));
  };
  const Index rank = adapter->options.rank;
  const Index cols = weight.shape[1];
  // An embedding gains the transpose, Aᵀ Bᵀ.
  const std::vector<R> left = adapter->is_table ? transposed_values(factor('A'), weight.shape[0]) : factor('B');
  const std::vector<R> right = adapter->is_table ? transposed_values(factor('B'), rank) : factor('A');
  const auto scale = static_cast<R>(adapter->options.scale());
  std::vector<R> sums(static_cast<std::size_t>(cols));
  for (Index row = 0; row < weight.shape[0]; ++row) {
    std::fill(sums.begin(), sums.end(), 0);
    for (Index k = 0; k < rank; ++k) {
      const R own = left[static_cast<std::size_t>(row * rank + k)];
      std::transform(sums.begin(), sums.end(), right.begin() + k * cols, sums.begin(),
                     [own](R sum, R value) { return sum + own * value; });
    }
    const auto first = values.begin() + row * cols;
    std::transform(first, first + cols, sums.begin(), first,
                   [scale](auto value, R sum) { return convert<typename P::Master>(convert<R>(value) + scale * sum); });
  }
  return values;
}

/// Fills a plain model of the same net.
template <Device D, PrecisionPolicy P>
void merge_into(ModelCore<D, P>& plain, const ModelCore<D, P>& adapted) {
  for (const WeightInfo& weight : plain.weights().infos()) {
    if (weight.tied_to.empty()) plain.set(weight.name, merged_values(adapted, weight));
  }
}

}  // namespace laminate::detail
