#pragma once

#include <concepts>
#include <type_traits>

namespace laminate::detail {

/// Its address stands for a type at run time.
template <class T>
  requires std::is_object_v<T>
inline constexpr char type_tag = 0;

/// A set of types. `a | b` is the union of two.
template <class... Ts>
  requires(std::is_object_v<Ts> && ...)
struct TypeSet {
  template <class T>
    requires std::is_object_v<T>
  constexpr auto operator+(std::type_identity<T> /*one*/) const {
    if constexpr ((std::same_as<T, Ts> || ...)) {
      return *this;
    } else {
      return TypeSet<Ts..., T>{};
    }
  }

  template <class... Others>
    requires(std::is_object_v<Others> && ...)
  constexpr auto operator|(TypeSet<Others...> /*others*/) const {
    return (*this + ... + std::type_identity<Others>{});
  }
};

}  // namespace laminate::detail
