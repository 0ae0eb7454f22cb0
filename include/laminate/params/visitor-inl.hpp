#pragma once

#include <laminate/params/visitor.hpp>

namespace laminate {

LAMINATE_INLINE void detail::LayerNames::set(const void* layer, const void* type, const std::string& name) {
  names_[{layer, type}] = name;
}

LAMINATE_INLINE std::string_view detail::LayerNames::get(const void* layer, const void* type) const {
  const auto found = names_.find({layer, type});
  return found == names_.end() ? std::string_view() : found->second;
}

LAMINATE_INLINE void ParameterVisitor::add(const std::string& name, Parameter& parameter) {
  if (!parameter) return;
  parameter.declaration_ = static_cast<int>(declarations_.size());
  declarations_.push_back(parameter);
  if (const auto tie = ties_.extract(&parameter)) return add_alias(joined(name), parameter, *tie.mapped());
  parameter.slot_ = static_cast<int>(parameters_.size());
  parameters_.push_back(parameter.stored());
  if (parameter.parts().empty()) {
    add_weight(joined(name), parameter, parameter.is_vector() ? parameter.cols() : parameter.rows(), {});
  }
  for (const Part& part : parameter.parts())
    add_weight(joined(part.name + "." + name), parameter, part.size, part.place);
}

LAMINATE_INLINE void ParameterVisitor::tie(const Parameter& alias, const Parameter& owner) { ties_[&alias] = &owner; }

LAMINATE_INLINE std::string ParameterVisitor::joined(const std::string& name) const {
  return prefix_.empty() || name.empty() ? prefix_ + name : prefix_ + "." + name;
}

LAMINATE_INLINE void ParameterVisitor::add_weight(const std::string& name, const Parameter& parameter, Index size,
                                                  std::function<Index(Index)> place) {
  require(slots_by_name_.emplace(name, parameter.slot_).second, "two parameters are named ", name);
  std::vector<Index> shape{size};
  if (!parameter.is_vector()) shape.push_back(parameter.cols());
  weights_.push_back({name, shape, "", parameter.slot_, std::move(place),
                      parameter.file_shape().empty() ? shape : parameter.file_shape(), parameter.is_statistic(),
                      parameter.declaration_, parameters_[static_cast<std::size_t>(parameter.slot_)].fold()});
}

LAMINATE_INLINE void ParameterVisitor::add_alias(const std::string& name, Parameter& alias, const Parameter& owner) {
  require(alias.rows() == owner.rows() && alias.cols() == owner.cols(), name, " is [", alias.rows(), ", ", alias.cols(),
          "], so it cannot be tied to a weight of [", owner.rows(), ", ", owner.cols(), "]");
  require(owner.parts().empty() && alias.parts().empty(), name, " cannot be tied: a parameter with parts is involved");
  alias.slot_ = owner.slot();
  if (Parameter& stored = parameters_[static_cast<std::size_t>(alias.slot_)]; stored.fold() > 1) stored = owner;
  std::string owner_name;
  for (WeightInfo& weight : weights_) {
    if (weight.slot != alias.slot_) continue;
    weight.fold = 1;  // a head's GEMMs need whole cells
    if (weight.tied_to.empty()) owner_name = weight.name;
  }
  add_weight(name, alias, alias.is_vector() ? alias.cols() : alias.rows(), {});
  weights_.back().tied_to = owner_name;
}

}  // namespace laminate
