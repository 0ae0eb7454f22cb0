#pragma once

#include <string>

namespace laminate {

/// What the rules that pick kernels know about a GPU. The defaults describe an H100 SXM.
struct Card {
  std::string name = "NVIDIA H100 80GB HBM3";
  int capability = 90;  ///< 10 × major + minor
  int multiprocessors = 132;
  bool runs_hopper_kernels = true;  ///< it is a Hopper, and this program was built for sm_90a
  int shared_bytes = 228 * 1024;    ///< of each multiprocessor
};

namespace detail::gpu {

/// What kernels may use beyond sm_80. A rule that picks a kernel asks for what that kernel needs.
struct CardTraits {
  bool wgmma = false;                ///< asynchronous MMA by warpgroups
  bool tma = false;                  ///< the tensor memory accelerator, and the mbarriers that count its bytes
  bool clusters = false;             ///< clusters of blocks, with multicast
  bool large_shared_memory = false;  ///< 227 KB for a block, where every card has 99 KB
  bool dependent_launch = false;     ///< a kernel may start before the one ahead of it has ended
};

inline CardTraits traits_of(const Card& card) {
  if (card.runs_hopper_kernels)
    return {.wgmma = true, .tma = true, .clusters = true, .large_shared_memory = true, .dependent_launch = true};
  return {};
}

}  // namespace detail::gpu
}  // namespace laminate
