#pragma once
/// Hopper's asynchronous warpgroup product: sums[64, N] += A[64, 32 bytes] B[N, 32 bytes]ᵀ.
///
/// Warp w of the four holds rows 16w … 16w + 15. Lane l holds, of each group j of eight columns, columns
/// 2(l % 4) and the next: of row l / 4 in sums[4j] and [4j + 1], and of the row eight below in the next two.

#include <laminate/cuda/sm90/tensor_map.cuh>

namespace laminate::detail::sm90 {

/// A tile in shared memory, made of TMA boxes one after another.
/// With AlongDepth, a box's rows run along the summed index. Otherwise they lie across it, as only bf16 may.
template <bool AlongDepth>
struct SharedTile {
  std::uint32_t address;

  /// wgmma's descriptor for the `step`-th of the four slices of a box's depth.
  __device__ std::uint64_t descriptor(int step) const {
    constexpr std::uint32_t eight_rows = 8 * box_row_bytes;
    constexpr std::uint32_t step_bytes = AlongDepth ? 32 : 2 * eight_rows;
    constexpr std::uint32_t swizzle_128 = 1U << 30U;
    constexpr std::uint32_t high = swizzle_128 | (eight_rows >> 4U);
    const std::uint32_t low = ((address & 0x3ffffU) >> 4U) + ((box_bytes >> 4U) << 16U) + step * (step_bytes >> 4U);
    return (std::uint64_t{high} << 32U) | low;
  }
};

inline constexpr int steps_per_box = 4;

/// Orders earlier register accesses before the products that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `Pending` committed groups are unfinished.
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving reads of `sums` above a wait.
template <int Count>
__device__ void pin(float (&sums)[Count]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// PTX wants every accumulator spelled out.
// clang-format off
#define LAMINATE_NAMES_64 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15" \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31" \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LAMINATE_NAMES_128 LAMINATE_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LAMINATE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define LAMINATE_SUMS_16(i) \
  LAMINATE_SUMS_4(i), LAMINATE_SUMS_4((i) + 4), LAMINATE_SUMS_4((i) + 8), LAMINATE_SUMS_4((i) + 12)
#define LAMINATE_SUMS_64(i) \
  LAMINATE_SUMS_16(i), LAMINATE_SUMS_16((i) + 16), LAMINATE_SUMS_16((i) + 32), LAMINATE_SUMS_16((i) + 48)
#define LAMINATE_WGMMA(flag, instruction, ...)                                                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned." instruction "; }" \
               : __VA_ARGS__                                                                            \
               : "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(static_cast<int>(add)),          \
                 "n"(ADepth ? 0 : 1), "n"(BDepth ? 0 : 1))

/// Starts one step of the product. Unless `add`, it overwrites `sums`.
template <Floating T, int Count, bool ADepth, bool BDepth>
  requires(Count == 64 || Count == 128) && (sizeof(T) == 2 || (ADepth && BDepth))
__device__ void wgmma(float (&sums)[Count], SharedTile<ADepth> a, SharedTile<BDepth> b, int step, bool add) {
  if constexpr (sizeof(T) == 2 && Count == 64) {
    LAMINATE_WGMMA("%66", "m64n128k16.f32.bf16.bf16 {" LAMINATE_NAMES_64 "}, %64, %65, add, 1, 1, %67, %68",
                   LAMINATE_SUMS_64(0));
  } else if constexpr (sizeof(T) == 2) {
    LAMINATE_WGMMA("%130", "m64n256k16.f32.bf16.bf16 {" LAMINATE_NAMES_128 "}, %128, %129, add, 1, 1, %131, %132",
                   LAMINATE_SUMS_64(0), LAMINATE_SUMS_64(64));
  } else if constexpr (Count == 64) {
    LAMINATE_WGMMA("%66", "m64n128k8.f32.tf32.tf32 {" LAMINATE_NAMES_64 "}, %64, %65, add, 1, 1",
                   LAMINATE_SUMS_64(0));
  } else {
    LAMINATE_WGMMA("%130", "m64n256k8.f32.tf32.tf32 {" LAMINATE_NAMES_128 "}, %128, %129, add, 1, 1",
                   LAMINATE_SUMS_64(0), LAMINATE_SUMS_64(64));
  }
}
// clang-format on

#undef LAMINATE_WGMMA
#undef LAMINATE_SUMS_64
#undef LAMINATE_SUMS_16
#undef LAMINATE_SUMS_4
#undef LAMINATE_NAMES_128
#undef LAMINATE_NAMES_64

}  // namespace laminate::detail::sm90
