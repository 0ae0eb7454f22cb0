#pragma once

#include <laminate/layers/context.hpp>
#include <laminate/ops/megakernel.hpp>
#include <numbers>

namespace laminate {

namespace detail {

/// The frequencies of FourierFeatures, in turns for each unit of x.
template <Index Count>
struct Frequencies {
  double turns[Count];

  template <std::floating_point R>
  LAMINATE_HD Few<R, 2> sine_and_cosine(Index k, R x) const {
    // Whole turns are dropped first, which is exact. A large angle would lose its last bits in the product with 2π.
    const R phase = static_cast<R>(turns[k]) * x;
    const R half_turns = 2 * (phase - std::rint(phase));
#ifdef __CUDA_ARCH__
    return {{sinpif(half_turns), cospif(half_turns)}};  // far less code than sin and cos, which take any angle
#else
    return {{math::sin(std::numbers::pi_v<R> * half_turns), math::cos(std::numbers::pi_v<R> * half_turns)}};
#endif
  }
};

/// A FeatureMap.
template <Index In, Index Count>
struct Waves {
  static constexpr int in = In;
  static constexpr int out = 2 * In * Count;
  Frequencies<Count> frequencies;

  template <std::floating_point R>
  LAMINATE_HD Few<R, 2> pair(const R* x, int col) const {
    return frequencies.sine_and_cosine(col / 2 % Count, x[col / 2 / Count]);
  }
};

/// For `each` over the rows, and each coordinate's frequencies.
template <Floating T, Index In, Index Count>
struct WriteWaves {
  Waves<In, Count> waves;
  View<const RealOf<T>> x;
  View<T> y;

  LAMINATE_HD void operator()(Index row, Index wave) const {
    const auto both = waves.pair(&x(row, 0), 2 * static_cast<int>(wave));
    for (int i = 0; i < 2; ++i) y(row, 2 * wave + i) = convert<T>(both[i]);
  }
};

/// For `each` over the rows and coordinates.
template <Floating T, Index Count>
struct WavesGradient {
  using R = RealOf<T>;
  Frequencies<Count> frequencies;
  View<const R> x;
  View<const T> dy;
  View<R> dx;

  LAMINATE_HD void operator()(Index row, Index axis) const {
    R sum = 0;
    for (Index k = 0; k < Count; ++k) {
      const auto both = frequencies.sine_and_cosine(k, x(row, axis));
      const T* own = &dy(row, 2 * (axis * Count + k));
      sum += static_cast<R>(frequencies.turns[k]) * (convert<R>(own[0]) * both[1] - convert<R>(own[1]) * both[0]);
    }
    dx(row, axis) = 2 * std::numbers::pi_v<R> * sum;
  }
};

}  // namespace detail

/// For each of `In` coordinates x, and then each of `Count` frequencies f: sin(2π f x) and cos(2π f x). By default the
/// angles are π x, 2π x, 4π x and so on, as in NeRF (Mildenhall et al.). It takes x in fp32 even in a bf16 model, and
/// saves it.
template <Index In, Index Count>
class FourierFeatures : public LayerBase<In, 2 * In * Count> {
  static_assert(In > 0 && Count > 0 && Count <= 64, "FourierFeatures needs a static width, and 1 to 64 frequencies");

public:
  struct Options {
    double lowest = 0.5;  ///< the first frequency
    double growth = 2;    ///< from each frequency to the next
  };

  FourierFeatures() : FourierFeatures(Options{}) {}

  explicit FourierFeatures(const Options& options) {
    for (double next = options.lowest; double& turns : frequencies_.turns) {
      turns = std::exchange(next, next * options.growth);
      require(turns > 0 && turns < 1e30, "FourierFeatures' frequencies must lie between 0 and 1e30, but one is ",
              turns);
    }
  }

  template <LayerContext C>
  auto forward(C& ctx, Tensor<typename C::Real> x) const {
    auto y = ctx.tensor(x.rows(), this->out());
    ctx.each("fourier features", x.rows(), In * Count,
             detail::WriteWaves<typename C::Element, In, Count>{encoding(), x, y.view()});
    return Forward{std::move(y), std::move(x)};
  }

  template <LayerContext C>
  Tensor<typename C::Real> backward(C& ctx, Tensor<typename C::Real> x, TensorOf<C> dy) const {
    auto dx = ctx.template allocate<typename C::Real>(x.rows(), In);
    ctx.each("fourier features gradient", x.rows(), In,
             detail::WavesGradient<typename C::Element, Count>{frequencies_, x, dy, dx.view()});
    return dx;
  }

  detail::Waves<In, Count> encoding() const { return {frequencies_}; }

private:
  detail::Frequencies<Count> frequencies_{};
};

template <Index In, Index Count>
inline constexpr bool detail::is_encoding<FourierFeatures<In, Count>> = true;

}  // namespace laminate
