#pragma once
/// The convolution ahead of the rule, inside its kernels. A warp takes 16 tokens of one head's q, k or v, and a lane
/// four of their channels.
///
/// Backwards, a token's gradient reaches the three inputs before it, which may be another warp's. So each strip hands
/// those three rows, its seam, to the strip before: through shared memory, or from a chunk's first strip through
/// global memory and JoinSeams.

#include <laminate/cuda/delta/chunk.cuh>

namespace laminate::detail::gpu::delta {

inline constexpr int strip_rows = 16;
inline constexpr int seam_rows = most_taps - 1;
static_assert(ConvProblem<bf16>::strip == chunk, "a chunk has one row of the tallies");

class ConvStrip {
public:
  using Four = Stored<bf16, 4>;
  using Rows = Few<Four, strip_rows>;
  using Values = Pack<float, 4>;

  /// What a warpgroup's strips exchange in backward.
  struct Exchange {
    Values seams[chunk / strip_rows][seam_rows][warp_size];
    Values tallies[chunk / strip_rows][most_taps][warp_size];
  };

  /// The chunk's strip of this `number`, in `cols` channels from `first_col` on.
  __device__ ConvStrip(const Chunks& all, const Task& task, int number, int first_col, int cols)
      : conv_(all.problem.conv),
        task_(task),
        top_(number * strip_rows),
        inside_(4 * lane_id() < cols),
        rows_(inside_ ? task.rows - top_ : 0),
        col_(first_col + (inside_ ? 4 * lane_id() : 0)),
        inputs_(read(conv_.x)) {}

  __device__ Rows read(View<const bf16> from) const {
    return conv_.rows<strip_rows>(from, task_.sequence, token(), {0, col_});
  }

  __device__ Rows read(HeadTile tile) const {
    Rows all;
#pragma unroll
    for (int i = 0; i < strip_rows; ++i) all[i] = in(tile, i);
    return all;
  }

  /// A lane's part of the strip's row `i` in a tile.
  __device__ Four& in(HeadTile tile, int i) const {
    return *shared_pointer<Four>(tile.from(top_, 0).at(i, 4 * lane_id()));
  }

  /// Writes a strip's rows in order, from its first.
  class Writer {
  public:
    __device__ Writer(const ConvStrip& strip, View<bf16> to, bool wanted = true)
        : next_(&to(strip.task_.top + strip.top_, strip.col_)), stride_(to.stride), left_(wanted ? strip.rows_ : 0) {}

    /// The store is predicated. Around a branch, the compiler would not interleave the work of several rows.
    __device__ void operator()(const Four& values) {
      asm volatile("{ .reg .pred p; setp.gt.s32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(next_),
                   "r"(values[0]), "r"(values[1]), "r"(left_--));
      next_ += stride_;
    }

  private:
    bf16* next_;
    Index stride_;
    int left_;
  };

  /// Calls `visit(i, result)` on each row. Beyond the chunk and the head, the results are zero.
  template <Callable<int, Four> Visit>
  __device__ void forward(const Visit& visit) const {
    each_sum([&](int i, const ConvWindow<float>& /*window*/, const Values& sum) {
      const Four result = narrow<bf16>(lanes<4>([&](int k) { return math::silu(sum[k]); }));
      visit(i, i < rows_ ? result : Four{});
    });
  }

  /// Writes dx and the chunk's tallies, and to `seams` what the chunk before lacks. It is for a whole warpgroup, which
  /// `barrier` waits for.
  template <Callable Barrier>
  __device__ void backward(const Rows& dy, const ConvGradient<bf16>& to, View<bf16> seams, Exchange& shared,
                           const Barrier& barrier) const {
    const int number = top_ / strip_rows;
    ConvAdjoint<float> adjoint;
    Writer write(*this, to.dx);
    each_sum([&](int i, const ConvWindow<float>& window, const Values& sum) {
      const Values gradient = widen(i < rows_ ? dy[i] : Four{});
      adjoint.push(window, lanes<4>([&](int k) { return gradient[k] * math::silu_derivative(sum[k]); }));
      if (i < seam_rows) {
        shared.seams[number][i][lane_id()] = adjoint.inputs[seam_rows];
      } else {
        write(narrow<bf16>(adjoint.inputs[seam_rows]));
      }
    });
#pragma unroll
    for (int back = 0; back < most_taps; ++back) shared.tallies[number][back][lane_id()] = adjoint.weights[back];
    barrier();

    const Index chunk_number = Index{task_.sequence} * conv_.in_sequence() + task_.first_token / chunk;
    const bool is_last = top_ + strip_rows == chunk;
#pragma unroll
    for (int i = 0; i < seam_rows; ++i) {
      const Values handed = shared.seams[is_last ? 0 : number + 1][i][lane_id()];
      const Values own = adjoint.inputs[seam_rows - 1 - i];
      write(narrow<bf16>(is_last ? own : plus(own, handed)));
      if (is_last && inside_) store(seams, Cell<4>{chunk_number * seam_rows + i, col_}, handed);
    }
    Values of_tap{};  // each warp adds up one tap
    for (const auto& of_strip : shared.tallies) of_tap = plus(of_tap, of_strip[number][lane_id()]);
    if (inside_) store(to.tallies, Cell<4>{chunk_number, 4 * (col_ + number)}, of_tap);
  }

private:
  __device__ int token() const { return task_.first_token + top_; }

  template <Callable<int, const ConvWindow<float>&, Values> Visit>
  __device__ void each_sum(const Visit& visit) const {
    const bool own_resets = conv_.resets(task_.sequence, token() + lane_id() % strip_rows);
    ConvWindow<float> window = conv_.window(task_.sequence, token(), {0, col_});
    const unsigned resets = __ballot_sync(whole_warp, own_resets);
#pragma unroll
    for (int i = 0; i < strip_rows; ++i) {
      const Values sum = window.push(widen(inputs_[i]), (resets >> i & 1U) != 0);
      visit(i, window, sum);
    }
  }

  const ConvProblem<bf16>& conv_;
  const Task& task_;
  int top_;
  bool inside_;
  int rows_, col_;
  Rows inputs_;
};

/// For `each` over the rows and cells of the seams: adds one to the end of the chunk before its own.
template <Floating T>
struct JoinSeams {
  View<const T> seams;
  View<T> dx;
  int in_sequence;
  Index length;

  __device__ void operator()(Index row, Index cell) const {
    const int number = static_cast<int>(row) / seam_rows;
    if (number % in_sequence == 0) return;
    const Cell<row_padding> at{
        number / in_sequence * length + number % in_sequence * chunk + row % seam_rows - seam_rows, cell * row_padding};
    store(dx, at, plus(load(dx, at), load(seams, Cell<row_padding>{row, at.col})));
  }
};

}  // namespace laminate::detail::gpu::delta
