#pragma once
/// How a net's parameters get their names and numbers.

#include <laminate/core/type_list.hpp>
#include <laminate/params/parameter.hpp>
#include <map>

namespace laminate {

/// A weight as users and files know it: a whole parameter, or one of its parts.
struct WeightInfo {
  std::string name;          ///< in PyTorch's style: "2.0.q_proj.weight"
  std::vector<Index> shape;  ///< {size} or {rows, cols}
  std::string tied_to;       ///< the weight whose values it shares, if any
  int slot = 0;
  std::function<Index(Index)> place;  ///< as in Part; empty for a whole parameter
  std::vector<Index> file_shape{};    ///< in weight files: `shape`, or for a Parameter::tensor its own
  bool statistic = false;             ///< its layer updates it, and no optimizer does
  int declaration = 0;                ///< as in Parameter
  Index fold = 1;                     ///< how many of its rows lie in each that is stored

  Index size() const { return shape.size() == 1 ? shape[0] : shape[0] * shape[1]; }
};

namespace detail {

/// The names of a net's layers, keyed by address and type, since a layer may share its address with one inside it.
class LayerNames {
public:
  template <std::destructible L>
  void add(const L& layer, const std::string& name) {
    set(&layer, &type_tag<L>, name);
  }

  /// Empty for a layer that is not part of the net.
  template <std::destructible L>
  std::string_view find(const L& layer) const {
    return get(&layer, &type_tag<L>);
  }

private:
  LAMINATE_INLINE void set(const void* layer, const void* type, const std::string& name);

  LAMINATE_INLINE std::string_view get(const void* layer, const void* type) const;

  std::map<std::pair<const void*, const void*>, std::string> names_;
};

}  // namespace detail

/// Walks a net once, as its Model is made, naming and numbering the parameters.
class ParameterVisitor {
public:
  /// Declares a parameter, unless it is absent. A part's name goes in front: "q_proj.weight".
  LAMINATE_INLINE void add(const std::string& name, Parameter& parameter);

  /// Declares a carried state.
  void add(CarriedState& state) {
    state.offset_ = state_width_;
    state_width_ += round_up(state.width(), row_padding);
  }

  /// Declares that the layer takes its depth from the batch, if that gives one.
  void add_loop() { loops_ = true; }

  /// Declares an inner layer's parameters, under `name` unless that is empty.
  template <class Inner>
    requires requires(Inner& layer, ParameterVisitor& visitor) { layer.parameters(visitor); }
  void child(const std::string& name, Inner& layer) {
    std::string outer = std::exchange(prefix_, joined(name));
    layer_names_.add(layer, prefix_);
    layer.parameters(*this);
    prefix_ = std::move(outer);
  }

  /// Makes `alias` share the values of `owner`. Call it before `alias` is added, and add `owner` first.
  LAMINATE_INLINE void tie(const Parameter& alias, const Parameter& owner);

  /// By slot.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const Parameter& declaration(int index) const { return declarations_[static_cast<std::size_t>(index)]; }
  const std::vector<WeightInfo>& weights() const { return weights_; }
  const detail::LayerNames& layer_names() const { return layer_names_; }
  Index state_width() const { return state_width_; }
  bool loops() const { return loops_; }

private:
  LAMINATE_INLINE std::string joined(const std::string& name) const;

  LAMINATE_INLINE void add_weight(const std::string& name, const Parameter& parameter, Index size,
                                  std::function<Index(Index)> place);

  LAMINATE_INLINE void add_alias(const std::string& name, Parameter& alias, const Parameter& owner);

  std::string prefix_;
  std::map<const Parameter*, const Parameter*> ties_;
  std::map<std::string, int> slots_by_name_;
  std::vector<Parameter> parameters_;
  std::vector<Parameter> declarations_;
  std::vector<WeightInfo> weights_;
  detail::LayerNames layer_names_;
  Index state_width_ = 0;
  bool loops_ = false;
};

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/params/visitor-inl.hpp>
#endif
