#pragma once

#include <laminate/params/visitor.hpp>
#include <string>
#include <unordered_map>
#include <vector>

namespace laminate::detail {

/// All that is known of a model's parameters apart from their values, by slot.
class ParameterTable {
public:
  struct Entry {
    Parameter parameter;
    std::string name;  ///< of its first weight
    bool frozen = false;

    /// Whether it gets a gradient.
    bool learns() const { return !frozen && !parameter.is_statistic(); }
  };

  LAMINATE_INLINE explicit ParameterTable(const ParameterVisitor& declared);

  int size() const { return static_cast<int>(entries_.size()); }
  Entry& operator[](int slot) { return entries_[static_cast<std::size_t>(slot)]; }
  const Entry& operator[](int slot) const { return entries_[static_cast<std::size_t>(slot)]; }

  /// Every named weight, in the net's order.
  const std::vector<WeightInfo>& infos() const { return infos_; }

  LAMINATE_INLINE const WeightInfo& find(const std::string& name) const;

  const LayerNames& layer_names() const { return layer_names_; }
  Index state_width() const { return state_width_; }
  bool loops() const { return loops_; }

  /// Says that a fused parameter's parts now lie one below another, or again as they were declared.
  LAMINATE_INLINE void set_sorted(int slot, bool sorted);
  bool any_sorted() const { return sorted_; }

private:
  std::vector<WeightInfo> infos_;
  LayerNames layer_names_;
  Index state_width_;
  bool loops_;
  std::unordered_map<std::string, std::size_t> index_;
  std::vector<Entry> entries_;
  bool sorted_ = false;
};

}  // namespace laminate::detail

#ifndef LAMINATE_COMPILED
#include <laminate/params/table-inl.hpp>
#endif
