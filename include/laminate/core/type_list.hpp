#pragma once

#include <concepts>
#include <type_traits>

namespace laminate::detail {

/// Its address stands for a type at run time.
template <class T>
  requires std::is_object_v<T>
inline constexpr char type_tag = 0;

}  // namespace laminate::detail
