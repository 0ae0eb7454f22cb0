#pragma once

namespace laminate::detail {

/// An F can be called with these arguments. std::invocable says the same, but instantiates a dozen type traits for each
/// lambda, and nvcc's time grows with the square of their number.
template <class F, class... Arguments>
concept Callable = requires(F& function, Arguments&&... arguments) {
  function(static_cast<Arguments&&>(arguments)...);
};

}  // namespace laminate::detail
