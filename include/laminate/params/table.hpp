#pragma once

#include <laminate/params/adapter.hpp>
#include <laminate/params/visitor.hpp>
#include <memory>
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
    bool is_adapter = false;

    /// It has been frozen ever since the model was adapted or quantised, so checkpoints leave it out.
    bool in_base = false;

    /// Whether it gets a gradient.
    bool learns() const { return !frozen && !parameter.is_statistic(); }
  };

  int size() const { return static_cast<int>(entries_.size()); }
  Entry& operator[](int slot) { return entries_[static_cast<std::size_t>(slot)]; }
  const Entry& operator[](int slot) const { return entries_[static_cast<std::size_t>(slot)]; }

  /// Every named weight, in the net's order.
  const std::vector<WeightInfo>& infos() const { return infos_; }

  LAMINATE_INLINE const WeightInfo& find(const std::string& name) const;

  const ParameterVisitor& declared() const { return declared_; }
  const LayerNames& layer_names() const { return declared_.layer_names(); }
  Index state_width() const { return declared_.state_width(); }
  bool loops() const { return declared_.loops(); }

  /// By declaration, so that an embedding and the head that is tied to it are adapted separately.
  const std::map<int, std::shared_ptr<const Adapter>>& adapters() const { return adapters_; }
  void add_adapter(int declaration, std::shared_ptr<const Adapter> adapter) {
    adapters_[declaration] = std::move(adapter);
  }

  /// Null if it has none.
  LAMINATE_INLINE const Adapter* adapter_of(const Parameter& parameter) const;
  LAMINATE_INLINE const Adapter* adapter_of(const WeightInfo& weight) const;

  /// Whether a weight is tied to another, and either has an adapter, so that merging makes them differ.
  LAMINATE_INLINE bool adapters_untie(const WeightInfo& weight) const;

  /// Says that a fused parameter's parts now lie one below another, or again as they were declared.
  LAMINATE_INLINE void set_sorted(int slot, bool sorted);
  bool any_sorted() const { return sorted_; }

protected:
  /// Takes on the parameters that `declared` has beyond the present ones.
  LAMINATE_INLINE void declare(const ParameterVisitor& declared);

private:
  ParameterVisitor declared_;
  std::vector<WeightInfo> infos_;
  std::map<int, std::shared_ptr<const Adapter>> adapters_;
  std::unordered_map<std::string, std::size_t> index_;
  std::vector<Entry> entries_;
  bool sorted_ = false;
};

}  // namespace laminate::detail

#ifndef LAMINATE_COMPILED
#include <laminate/params/table-inl.hpp>
#endif
