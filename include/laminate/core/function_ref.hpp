#pragma once

#include <concepts>
#include <laminate/core/concepts.hpp>
#include <memory>
#include <type_traits>
#include <utility>

namespace laminate::detail {

template <class Signature>
  requires std::is_function_v<Signature>
class FunctionRef;

/// A reference to a callable, like C++26's std::function_ref. A function that takes one is compiled once, and not once
/// for each lambda. The callable must outlive it.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
public:
  template <class Function>
    requires(!std::same_as<Function, FunctionRef> && Callable<const Function&, Arguments...>)
  FunctionRef(const Function& callable) : callable_(std::addressof(callable)), call_(call<Function>) {}

  Result operator()(Arguments... arguments) const { return call_(callable_, static_cast<Arguments&&>(arguments)...); }

  /// The same call on a copy of the callable.
  FunctionRef of_copy(const void* copy) const {
    FunctionRef other = *this;
    other.callable_ = copy;
    return other;
  }

private:
  template <Callable<Arguments...> Function>
  static Result call(const void* callable, Arguments... arguments) {
    return static_cast<Result>((*static_cast<const Function*>(callable))(static_cast<Arguments&&>(arguments)...));
  }

  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace laminate::detail
