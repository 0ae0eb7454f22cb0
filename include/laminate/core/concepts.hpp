#pragma once
/// Light forms of standard concepts. libstdc++ instantiates dozens of traits to check one type against those, and
/// nvcc's time grows with the square of their number. For the same reason, the headers that every program includes call
/// the algorithms on iterators, and not those of std::ranges.

namespace laminate::detail {

/// For std::invocable.
template <class F, class... Arguments>
concept Callable =
    requires(F& function, Arguments&&... arguments) { function(static_cast<Arguments&&>(arguments)...); };

template <class T>
concept TriviallyCopyable = __is_trivially_copyable(T);

/// For std::movable.
template <class T>
concept Movable = __is_constructible(T, T&&);

}  // namespace laminate::detail
