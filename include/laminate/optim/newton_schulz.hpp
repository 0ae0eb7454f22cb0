#pragma once
/// Brings the singular values of a matrix X near 1. X is scaled to a norm of 1, and then five times:
///
///   A = X Xᵀ     P = a I + b A + c A A     X = P X
///
/// A tall X takes A = Xᵀ X and X P instead, so that A is the smaller square and nothing is transposed. The norm comes
/// from the first A's trace, and scales go into P, so only GEMMs pass over X.
///
/// For a long X, most of the work is in the two GEMMs that have X in them. Two iterations can share those: the second's
/// A is P A P, and X takes the product of both P. With three, A's rounding errors can diverge in bf16.

#include <laminate/core/team.hpp>
#include <laminate/ops/gemm.hpp>
#include <laminate/runtime/queue.hpp>

namespace laminate::detail {

/// Gives, on the device, a factor for the result.
template <class S>
concept ResultScale = Functor<S> && requires(const S scale) {
  { scale.template value<float>() } -> std::same_as<float>;
};

/// For `rows`, on one row as long as A's side. It writes 1 / ‖X‖ and then the result's scale to `factors`.
template <Floating T, ResultScale Scale>
struct FindFactors {
  using Element = T;
  using R = RealOf<T>;
  View<const T> gram;
  Scale scale;
  R* factors;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    const R trace = team.sum([&](Cell<Group::width> at) {
      return lanes<Group::width>(
          [&](int i) { return at.col + i < gram.rows ? convert<R>(gram(at.col + i, at.col + i)) : 0; });
    });
    if (!team.leads()) return;
    factors[0] = 1 / math::max(std::sqrt(trace), static_cast<R>(1e-7));
    factors[1] = scale.template value<R>();
  }
};

/// Source: the Gram matrix of `*factor` × X, from that of X.
template <Floating T>
struct RescaledGram {
  using Element = T;
  View<const T> gram;
  const RealOf<T>* factor;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto values = load(gram, at);
    return lanes<W>([&](int i) { return *factor * *factor * values[i]; });
  }
};

/// Epilogue of A A: stores P, times `*factor` unless that is null.
template <Floating T>
struct NewtonSchulzPolynomial {
  using Element = T;
  using R = RealOf<T>;
  View<T> out;
  View<const T> gram;
  const R* factor;
  R scale = 1;

  LAMINATE_HD bool begin() {
    if (factor != nullptr) scale = *factor;
    return true;
  }

  template <int W>
  LAMINATE_HD Stored<T, W> fetch(Cell<W> at) const {
    return load_stored(gram, at);
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& square, const Stored<T, W>& fetched) const {
    constexpr auto a = static_cast<R>(3.4445);
    constexpr auto b = static_cast<R>(-4.7750);
    constexpr auto c = static_cast<R>(2.0315);
    const auto first = widen(fetched);
    const auto diagonal = static_cast<int>(at.row - at.col);
    store(out, at, lanes<W>([&](int i) { return scale * ((i == diagonal ? a : 0) + b * first[i] + c * square[i]); }));
  }
};

template <Operations Ops, Floating T>
class NewtonSchulz {
  using R = RealOf<T>;

public:
  /// The result goes to `out`, and `in` is overwritten.
  NewtonSchulz(Ops& ops, View<T> in, View<T> out) : ops_(ops), x_(in), next_(out), side_(std::min(in.rows, in.cols)) {}

  /// X changes places three or five times, and so ends in `out`.
  template <ResultScale Scale>
  void run(const Scale& scale) {
    const auto memory = ops_.template allocate<R>(1, 2);
    R* factors = memory.view().data;
    form_gram();
    ops_.rows("newton-schulz norm", 1, side_, FindFactors<T, Scale>{gram_, scale, factors});
    ops_.map("newton-schulz norm", side_, side_, RescaledGram<T>{gram_, factors}, Store(gram_.view()));
    iterate_twice(factors);
    form_gram();
    iterate_twice(nullptr);
    form_gram();
    iterate(factors + 1);
  }

private:
  Tensor<T> square() const { return ops_.template allocate<T>(side_, side_); }

  template <Form F = Form::ab, Epilogue E>
  void multiply(Factors<T> term, const E& epilogue) const {
    ops_.template product<F, T>("newton-schulz", {&term, 1}, epilogue);
  }

  void form_gram() const {
    x_.rows > x_.cols ? multiply<Form::atb>({x_, x_}, Store(gram_.view()))
                      : multiply<Form::abt>({x_, x_}, Store(gram_.view()));
  }

  void form_polynomial(const Tensor<T>& out, const R* factor) const {
    multiply({gram_, gram_}, NewtonSchulzPolynomial<T>{out.view(), gram_, factor});
  }

  void apply(const Tensor<T>& polynomial) {
    multiply(x_.rows > x_.cols ? Factors<T>{x_, polynomial} : Factors<T>{polynomial, x_}, Store(next_));
    std::swap(x_, next_);
  }

  /// These two start from X's Gram matrix, and also multiply X by `*factor` unless that is null.
  void iterate(const R* factor) {
    form_polynomial(first_, factor);
    apply(first_);
  }

  void iterate_twice(const R* factor) {
    if (!second_) {
      iterate(factor);
      form_gram();
      return iterate(nullptr);
    }
    form_polynomial(first_, nullptr);
    multiply({first_, gram_}, Store(second_.view()));
    multiply({second_, first_}, Store(gram_.view()));
    form_polynomial(second_, factor);
    multiply(x_.rows > x_.cols ? Factors<T>{first_, second_} : Factors<T>{second_, first_}, Store(gram_.view()));
    apply(gram_);
  }

  Ops& ops_;
  View<T> x_;
  View<T> next_;
  Index side_;
  Tensor<T> gram_ = square();
  Tensor<T> first_ = square();
  Tensor<T> second_ = std::max(x_.rows, x_.cols) > 3 * side_ ? square() : Tensor<T>{};  // if iterations share
};

}  // namespace laminate::detail
