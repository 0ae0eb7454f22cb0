#pragma once

#include <algorithm>
#include <laminate/params/table.hpp>

namespace laminate::detail {

LAMINATE_INLINE void ParameterTable::declare(const ParameterVisitor& declared) {
  declared_ = declared;
  for (const Parameter& parameter : std::span(declared.parameters()).subspan(entries_.size()))
    entries_.push_back({parameter, ""});
  for (const WeightInfo& info : std::span(declared.weights()).subspan(infos_.size())) {
    infos_.push_back(info);
    index_.emplace(info.name, index_.size());
    if (std::string& name = (*this)[info.slot].name; name.empty()) name = info.name;
  }
}

LAMINATE_INLINE const WeightInfo& ParameterTable::find(const std::string& name) const {
  const auto found = index_.find(name);
  require(found != index_.end(), "the model has no weight named ", name);
  return infos_[found->second];
}

LAMINATE_INLINE const Adapter* ParameterTable::adapter_of(const Parameter& parameter) const {
  const auto found = adapters_.find(parameter.declaration());
  return found != adapters_.end() ? found->second.get() : nullptr;
}

LAMINATE_INLINE const Adapter* ParameterTable::adapter_of(const WeightInfo& weight) const {
  const Adapter* adapter = adapter_of(declared_.declaration(weight.declaration));
  return adapter != nullptr && std::count(adapter->weights.begin(), adapter->weights.end(), weight.name) > 0 ? adapter
                                                                                                             : nullptr;
}

LAMINATE_INLINE bool ParameterTable::adapters_untie(const WeightInfo& weight) const {
  return !weight.tied_to.empty() && (adapter_of(weight) != nullptr || adapter_of(find(weight.tied_to)) != nullptr);
}

LAMINATE_INLINE void ParameterTable::set_sorted(int slot, bool sorted) {
  auto part = (*this)[slot].parameter.parts().begin();
  Index first = 0;
  for (WeightInfo& weight : infos_) {
    if (weight.slot != slot) continue;
    const auto in_order = [first](Index i) { return first + i; };
    weight.place = sorted ? in_order : part->place;
    first += part++->size;
  }
  sorted_ = sorted;
}

}  // namespace laminate::detail
