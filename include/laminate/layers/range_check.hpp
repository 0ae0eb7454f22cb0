#pragma once
/// Tokens are checked on the device, where they may already be. A bad one cancels the step's update, and
/// leaves a note that the host reads without waiting.

#include <laminate/core/error.hpp>
#include <laminate/core/view.hpp>
#include <laminate/optim/report.hpp>

namespace laminate {

namespace detail {

/// In host-visible memory. A note is one word, so that threads that race to write it still leave a whole one.
struct FaultNote {
  /// Each serves two kinds of RangeCheck::Of. It has the value above; below, the limit and which of the two it is.
  volatile std::uint64_t words[3];

  /// Throws if there is a note, and clears all.
  void raise() {
    constexpr const char* wordings[][2] = {{"token ", " is outside the vocabulary of "},
                                           {"label ", " is outside the vocabulary of "},
                                           {"position ", " is outside the learned positions, of which there are "},
                                           {"the length ", " is not from 1 to the batch's "},
                                           {"a sequence has ", " documents, but BatchOptions::documents is "},
                                           {"the weight of sample ", " is negative or not finite, in a batch of "}};
    std::string fault;
    for (std::size_t i = std::size(words); i-- > 0;) {
      const std::uint64_t note = words[i];
      if (note == 0) continue;
      words[i] = 0;
      const auto& wording = wordings[2 * i + (note & 1U)];
      fault = message(wording[0], static_cast<Token>(note >> 32U), wording[1], static_cast<std::uint32_t>(note) >> 1U);
    }
    require(fault.empty(), fault, "; its batch changed no weight, but spoils any Gradients that it was added to");
  }
};

}  // namespace detail

/// For functors that index by a token or a label.
struct RangeCheck {
  enum class Of : std::uint8_t { token, label, position, length, documents, weight };

  detail::Totals* totals;
  detail::FaultNote* note;

  /// Whether `value` is in 0 … limit − 1. If not, the fault is noted, and the caller must not index by it.
  LAMINATE_HD bool operator()(Of what, Token value, Index limit) const {
    if (value >= 0 && value < limit) return true;
    fail(what, value, limit);
    return false;
  }

  LAMINATE_HD void fail(Of what, Token value, Index limit) const {
    const auto kind = static_cast<unsigned>(what);
    totals->faulted = 1;
    note->words[kind / 2] = (std::uint64_t{static_cast<std::uint32_t>(value)} << 32U) |
                            (static_cast<std::uint64_t>(limit) << 1U) | (kind % 2);
  }
};

}  // namespace laminate
