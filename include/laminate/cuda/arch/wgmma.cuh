#pragma once
/// wgmma, Hopper's asynchronous warpgroup MMA: acc[64, N] += A[64, K] B[N, K]ᵀ, where one instruction's K is 32 bytes.
/// Warp w of the four holds rows 16w … 16w + 15 of the accumulators, in the layout of fragment.cuh.

#include <concepts>
#include <cstdint>
#include <laminate/cuda/arch/element.cuh>
#include <laminate/cuda/arch/sm90.cuh>

namespace laminate::detail::sm90 {

/// Which index of an operand is contiguous in memory: K, or the other one (M of A, N of B).
enum class Major : std::uint8_t { k, mn };

template <class Operand>
concept SharedOperand = requires(const Operand operand) {
  { Operand::major } -> std::convertible_to<Major>;
  { operand.descriptor(0) } -> std::same_as<std::uint64_t>;
};

/// An operand in shared memory, as TMA leaves it: a box of `Rows` rows for each 128 bytes of its width. wgmma takes an
/// MN-major operand only if MmaTraits::mma_transposes says so.
template <Major Layout, int Rows = box_rows>
struct SharedTile {
  static constexpr Major major = Layout;
  std::uint32_t address;

  /// wgmma's matrix descriptor for the `step`-th 32 bytes of K.
  __device__ std::uint64_t descriptor(int step) const {
    constexpr std::uint32_t eight_rows = 8 * box_row_bytes;
    constexpr std::uint32_t box = Rows * box_row_bytes;
    constexpr std::uint32_t swizzle_128 = 1U << 30U;
    const std::uint32_t offset = Layout == Major::k ? step / 4 * box + step % 4 * 32 : step * 2 * eight_rows;
    std::uint64_t result = 0;
    // Volatile, or the compiler would compute all of a loop's descriptors ahead of the loop, and spill them.
    asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
                 : "=l"(result)
                 : "r"((address & 0x3ffffU) >> 4U), "r"(((box >> 4U) << 16U) + (offset >> 4U)),
                   "n"(swizzle_128 | (eight_rows >> 4U)));
    return result;
  }
};

inline constexpr int k_steps_per_box = 4;

/// Orders earlier register accesses before the wgmma instructions that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `Pending` committed groups are unfinished.
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving accesses to wgmma's registers across a fence or a wait.
template <int Count>
__device__ void fence_operand(float (&acc)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

template <int Count>
__device__ void fence_operand(std::uint32_t (&pairs)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
}

// PTX wants every accumulator spelled out.
// clang-format off
#define LAMINATE_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define LAMINATE_NAMES_16 LAMINATE_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LAMINATE_NAMES_24 LAMINATE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define LAMINATE_NAMES_32 LAMINATE_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define LAMINATE_NAMES_64 LAMINATE_NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LAMINATE_NAMES_128 LAMINATE_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LAMINATE_ACC_4(i) "+f"(acc[i]), "+f"(acc[(i) + 1]), "+f"(acc[(i) + 2]), "+f"(acc[(i) + 3])
#define LAMINATE_ACC_16(i) \
  LAMINATE_ACC_4(i), LAMINATE_ACC_4((i) + 4), LAMINATE_ACC_4((i) + 8), LAMINATE_ACC_4((i) + 12)
#define LAMINATE_ACC_32(i) LAMINATE_ACC_16(i), LAMINATE_ACC_16((i) + 16)
#define LAMINATE_ACC_64(i) LAMINATE_ACC_32(i), LAMINATE_ACC_32((i) + 32)
#define LAMINATE_ACC_128 LAMINATE_ACC_64(0), LAMINATE_ACC_64(64)
#define LAMINATE_WGMMA(flag, instruction) \
  "{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned." instruction "; }"
#define LAMINATE_BOTH_SHARED \
  "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(static_cast<int>(accumulate)), \
  "n"(A::major == Major::k ? 0 : 1), "n"(B::major == Major::k ? 0 : 1)
#define LAMINATE_A_IN_REGISTERS \
  "r"(a[4 * step]), "r"(a[4 * step + 1]), "r"(a[4 * step + 2]), "r"(a[4 * step + 3]), "l"(b.descriptor(step)), \
  "r"(static_cast<int>(accumulate)), "n"(B::major == Major::k ? 0 : 1)

/// Issues the instruction for the `step`-th 32 bytes of K. Unless `accumulate`, it overwrites `acc`.
template <Floating T, int Count, SharedOperand A, SharedOperand B>
  requires(Count == 64 || (((Count % 8 == 0 && Count <= 32) || Count == 128) && gpu::MmaTraits<T>::mma_k == 16)) &&
          (gpu::MmaTraits<T>::mma_transposes || (A::major == Major::k && B::major == Major::k))
__device__ void wgmma(float (&acc)[Count], A a, B b, int step, bool accumulate) {
  if constexpr (Count == 8) {
    asm volatile(LAMINATE_WGMMA("%10", "m64n16k16.f32.bf16.bf16 {" LAMINATE_NAMES_8 "}, %8, %9, add, 1, 1, %11, %12")
                 : LAMINATE_ACC_4(0), LAMINATE_ACC_4(4) : LAMINATE_BOTH_SHARED);
  } else if constexpr (Count == 24) {
    asm volatile(LAMINATE_WGMMA("%26", "m64n48k16.f32.bf16.bf16 {" LAMINATE_NAMES_24 "}, %24, %25, add, 1, 1, %27, %28")
                 : LAMINATE_ACC_16(0), LAMINATE_ACC_4(16), LAMINATE_ACC_4(20) : LAMINATE_BOTH_SHARED);
  } else if constexpr (Count == 16) {
    asm volatile(LAMINATE_WGMMA("%18", "m64n32k16.f32.bf16.bf16 {" LAMINATE_NAMES_16 "}, %16, %17, add, 1, 1, %19, %20")
                 : LAMINATE_ACC_16(0) : LAMINATE_BOTH_SHARED);
  } else if constexpr (Count == 32) {
    asm volatile(LAMINATE_WGMMA("%34", "m64n64k16.f32.bf16.bf16 {" LAMINATE_NAMES_32 "}, %32, %33, add, 1, 1, %35, %36")
                 : LAMINATE_ACC_32(0) : LAMINATE_BOTH_SHARED);
  } else if constexpr (Count == 128) {
    asm volatile(LAMINATE_WGMMA("%130", "m64n256k16.f32.bf16.bf16 {" LAMINATE_NAMES_128 "}, %128, %129, add, 1, 1, %131, %132")
                 : LAMINATE_ACC_128 : LAMINATE_BOTH_SHARED);
  } else if constexpr (gpu::MmaTraits<T>::mma_k == 16) {
    asm volatile(LAMINATE_WGMMA("%66", "m64n128k16.f32.bf16.bf16 {" LAMINATE_NAMES_64 "}, %64, %65, add, 1, 1, %67, %68")
                 : LAMINATE_ACC_64(0) : LAMINATE_BOTH_SHARED);
  } else {
    asm volatile(LAMINATE_WGMMA("%66", "m64n128k8.f32.tf32.tf32 {" LAMINATE_NAMES_64 "}, %64, %65, add, 1, 1")
                 : LAMINATE_ACC_64(0) : LAMINATE_BOTH_SHARED);
  }
}

/// The same for operands in e4m3. The tensor cores keep only about 14 bits of such sums.
template <int Count>
  requires(Count == 64 || Count == 128)
__device__ void wgmma_fp8(float (&acc)[Count], SharedTile<Major::k> a, SharedTile<Major::k> b, int step, bool accumulate) {
  if constexpr (Count == 64) {
    asm volatile(LAMINATE_WGMMA("%66", "m64n128k32.f32.e4m3.e4m3 {" LAMINATE_NAMES_64 "}, %64, %65, add, 1, 1")
                 : LAMINATE_ACC_64(0) : "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(static_cast<int>(accumulate)));
  } else {
    asm volatile(LAMINATE_WGMMA("%130", "m64n256k32.f32.e4m3.e4m3 {" LAMINATE_NAMES_128 "}, %128, %129, add, 1, 1")
                 : LAMINATE_ACC_128 : "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(static_cast<int>(accumulate)));
  }
}

/// The same with A in registers, as gpu::to_operand leaves it.
template <std::same_as<bf16> T, int Count, int Pairs, SharedOperand B>
  requires(Count == 8 || Count == 16 || Count == 32 || Count == 64 || Count == 128)
__device__ void wgmma(float (&acc)[Count], const std::uint32_t (&a)[Pairs], B b, int step, bool accumulate) {
  if constexpr (Count == 8) {
    asm volatile(LAMINATE_WGMMA("%13", "m64n16k16.f32.bf16.bf16 {" LAMINATE_NAMES_8 "}, {%8,%9,%10,%11}, %12, add, 1, 1, %14")
                 : LAMINATE_ACC_4(0), LAMINATE_ACC_4(4) : LAMINATE_A_IN_REGISTERS);
  } else if constexpr (Count == 16) {
    asm volatile(LAMINATE_WGMMA("%21", "m64n32k16.f32.bf16.bf16 {" LAMINATE_NAMES_16 "}, {%16,%17,%18,%19}, %20, add, 1, 1, %22")
                 : LAMINATE_ACC_16(0) : LAMINATE_A_IN_REGISTERS);
  } else if constexpr (Count == 32) {
    asm volatile(LAMINATE_WGMMA("%37", "m64n64k16.f32.bf16.bf16 {" LAMINATE_NAMES_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38")
                 : LAMINATE_ACC_32(0) : LAMINATE_A_IN_REGISTERS);
  } else if constexpr (Count == 128) {
    asm volatile(LAMINATE_WGMMA("%133", "m64n256k16.f32.bf16.bf16 {" LAMINATE_NAMES_128 "}, {%128,%129,%130,%131}, %132, add, 1, 1, %134")
                 : LAMINATE_ACC_128 : LAMINATE_A_IN_REGISTERS);
  } else {
    asm volatile(LAMINATE_WGMMA("%69", "m64n128k16.f32.bf16.bf16 {" LAMINATE_NAMES_64 "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70")
                 : LAMINATE_ACC_64(0) : LAMINATE_A_IN_REGISTERS);
  }
}
// clang-format on

#undef LAMINATE_A_IN_REGISTERS
#undef LAMINATE_BOTH_SHARED
#undef LAMINATE_WGMMA
#undef LAMINATE_ACC_128
#undef LAMINATE_ACC_64
#undef LAMINATE_ACC_32
#undef LAMINATE_ACC_16
#undef LAMINATE_ACC_4
#undef LAMINATE_NAMES_128
#undef LAMINATE_NAMES_64
#undef LAMINATE_NAMES_32
#undef LAMINATE_NAMES_24
#undef LAMINATE_NAMES_16
#undef LAMINATE_NAMES_8

/// Issues a whole bf16 GEMM over `K`, as one committed group.
template <int K, int Count, class A, Major BMajor, int BRows>
  requires requires(float (&acc)[Count], const A& a) { wgmma<bf16>(acc, a, SharedTile<BMajor, BRows>{}, 0, true); }
__device__ void start_gemm(float (&acc)[Count], const A& a, SharedTile<BMajor, BRows> b, bool accumulate) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < K / gpu::MmaTraits<bf16>::mma_k; ++step)
    wgmma<bf16>(acc, a, b, step, accumulate || step > 0);
  wgmma_commit();
}

}  // namespace laminate::detail::sm90
