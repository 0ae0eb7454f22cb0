#pragma once
/// Tokens are checked on the device, where they may already be. A bad one cancels the step's update, and
/// leaves a note that the host reads without waiting.

#include <laminate/core/error.hpp>
#include <laminate/core/view.hpp>
#include <laminate/optim/report.hpp>

namespace laminate {

namespace detail {

/// In host-visible memory. One word, so that threads that race to write it still leave a whole note.
struct FaultNote {
  volatile std::uint64_t word;  // the value above; below, the limit and whether the value is a label

  /// Throws if there is a note, and clears it.
  void raise() {
    const std::uint64_t note = word;
    if (note == 0) return;
    word = 0;
    throw Error(message((note & 1U) != 0 ? "label " : "token ", static_cast<Token>(note >> 32U),
                        " is outside the vocabulary of ", static_cast<std::uint32_t>(note) >> 1U,
                        "; its batch changed no weight, but spoils any Gradients that it was added to"));
  }
};

}  // namespace detail

/// For functors that index by a token or a label.
struct RangeCheck {
  enum class Of : std::uint8_t { token, label };

  detail::Totals* totals;
  detail::FaultNote* note;

  /// Whether `value` is in 0 … limit − 1. If not, the fault is noted, and the caller must not index by it.
  LAMINATE_HD bool operator()(Of what, Token value, Index limit) const {
    if (value >= 0 && value < limit) return true;
    totals->faulted = 1;
    note->word = (std::uint64_t{static_cast<std::uint32_t>(value)} << 32U) | (static_cast<std::uint64_t>(limit) << 1U) |
                 (what == Of::label ? 1U : 0U);
    return false;
  }
};

}  // namespace laminate
