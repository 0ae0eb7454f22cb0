#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

namespace laminate::detail {

/// Gives a variable another value for as long as it lives.
template <std::copyable T>
class [[nodiscard]] Override {
public:
  Override(T& variable, std::type_identity_t<T> value)
      : variable_(variable), outer_(std::exchange(variable, std::move(value))) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = std::move(outer_); }

private:
  T& variable_;
  T outer_;
};

}  // namespace laminate::detail
