#pragma once

#include <laminate/memory/tensor.hpp>
#include <optional>
#include <set>
#include <vector>

namespace laminate::detail {

/// The keys and values of the earlier tokens of some sequences, for every Attention of a net. A pass with a cache
/// either prefills one sequence from its start, or decodes: it takes one more token of each, with its position.
///
/// Layers get their entries in the order in which they run, so each pass of a Loop has its own. A dry run ahead of
/// `allocate` finds the sizes.
template <Floating T>
class KvCache {
public:
  /// One layer's rows. Position p of a sequence lies in slot p mod `slots`, so a sliding window is a ring.
  struct Entry {
    View<T> values;  ///< [sequences × slots, cols], or in a prefill only that sequence's rows
    Index slots;
  };

  KvCache(Index sequences, Index length) : sequences_(sequences), length_(length) {}

  /// The most tokens that a sequence may have.
  Index length() const { return length_; }

  /// Starts a pass that prefills this sequence, or without one a pass that decodes.
  void begin(std::optional<Index> prefilled) {
    prefilled_ = prefilled;
    used_ = 0;
  }

  bool decodes() const { return !prefilled_; }

  Entry next(Index window, Index cols) {
    const Index slots = window > 0 ? std::min(window, length_) : length_;
    if (!allocated_ && used_ == offsets_.size()) offsets_.push_back(layout_.add<T>(sequences_ * slots, cols));
    require(used_ < offsets_.size(), "with a key/value cache, every pass must run the same Attention layers");
    View<T> values{reinterpret_cast<T*>(placeholder_address()), sequences_ * slots, cols, padded_stride<T>(cols)};
    if (allocated_) values = layout_.tensor<T>(offsets_[used_], values.rows, cols).view();
    ++used_;
    return {prefilled_ ? values.slice_rows(*prefilled_ * slots, slots) : values, slots};
  }

  std::size_t bytes() const { return layout_.bytes(); }

  void allocate(Ledger& ledger) {
    if (bytes() > 0) layout_.allocate(ledger, "the key/value cache");
    allocated_ = true;
  }

  /// For a layer whose earlier keys all change once a sequence has more than `tokens`, as under longrope.
  void expires_after(Index tokens) { expiries_.insert(tokens); }

  /// Whether a sequence of so many tokens must be prefilled again before it takes one more.
  bool has_expired(Index tokens) const { return expiries_.contains(tokens); }

private:
  Index sequences_, length_;
  Layout layout_;
  std::vector<std::size_t> offsets_;
  bool allocated_ = false;
  std::set<Index> expiries_;
  std::optional<Index> prefilled_;
  std::size_t used_ = 0;
};

/// True for a net whose layers are all known to work with a KvCache, so that `generate` uses one unasked.
template <class>
inline constexpr bool suits_kv_cache = false;

}  // namespace laminate::detail
