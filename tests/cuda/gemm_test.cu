/// The GEMMs themselves, on shapes that cross tiles, bands, ring laps and scratch blocks.

#include "support/back_end.hpp"

namespace laminate::test {

/// Small integers, whose products every precision forms exactly.
LAMINATE_HD inline int small_integer(Index seed, Index row, Index col) {
  return static_cast<int>(RandomKey(seed).fork(row * 100'003 + col).bits() % 7) - 3;
}

template <class T>
struct FillFactor {
  View<T> out;
  Index seed;
  bool transposed;

  LAMINATE_HD void operator()(Index row, Index col) const {
    out(row, col) =
        convert<T>(static_cast<float>(transposed ? small_integer(seed, col, row) : small_integer(seed, row, col)));
  }
};

/// Adds to fp32 sums, so that a cell that is finished twice or never shows.
template <class T>
struct AddToSums : EpilogueBase<T> {
  View<float> sums;

  template <int W>
  LAMINATE_HD Pack<float, W> fetch(Cell<W> at) const {
    return load(sums, at);
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<float, W>& values, const Pack<float, W>& before) const {
    store(sums, at, lanes<W>([&](int i) { return before[i] + values[i]; }));
  }
};

/// Takes the same terms away again, one term at a time.
template <class T>
struct SubtractPlainly {
  View<float> sums;
  Factors<T> term;
  Form form;

  LAMINATE_HD void operator()(Index row, Index col) const {
    float sum = 0;
    for (Index k = 0; k < (form == Form::atb ? term.a.rows : term.a.cols); ++k) {
      sum += convert<float>(form == Form::atb ? term.a(k, row) : term.a(row, k)) *
             convert<float>(form == Form::abt ? term.b(col, k) : term.b(k, col));
    }
    sums(row, col) -= sum;
  }
};

/// A rule whose arithmetic gives NaN.
struct Poison {
  static constexpr int moments = 0;
  double lr = 1;

  struct Update {
    float infinity;

    template <class R>
    LAMINATE_HD void operator()(R& weight, R /*gradient*/, R* /*state*/) const {
      weight = (weight + infinity) - infinity;
    }
  };

  LAMINATE_HD Update at(Step /*step*/) const { return {INFINITY}; }
};

namespace {

struct Shape {
  Index rows, cols;
  std::vector<Index> depths;
  bool suits_hopper = true;  ///< unless it has too large a K for its few tiles, or too many terms
};

template <Form F, class T>
void expect_exact(Cuda& device, const Shape& shape, bool on_hopper) {
  constexpr std::size_t bytes = std::size_t{256} << 20;
  CudaOperations ops(device, std::make_shared<detail::Arena>(device.memory().allocate("test", bytes), bytes));
  std::vector<Tensor<T>> owners;
  const auto factor = [&](Index extent, Index depth, bool transposed) {
    const auto view =
        owners.emplace_back(transposed ? ops.allocate<T>(depth, extent) : ops.allocate<T>(extent, depth)).view();
    ops.each("fill", view.rows, view.cols, FillFactor<T>{view, static_cast<Index>(owners.size()), transposed});
    return view;
  };
  std::vector<Factors<T>> terms;
  for (const Index depth : shape.depths)
    terms.push_back({factor(shape.rows, depth, F == Form::atb), factor(shape.cols, depth, F != Form::abt)});

  const auto sums = ops.allocate<float>(shape.rows, shape.cols);
  ops.each("fill", shape.rows, shape.cols, FillFactor<float>{sums.view(), 0, false});
  const auto before = device.launched(Path::hopper);
  ops.product<F, T>("test", terms, AddToSums<T>{{}, sums.view()});
  EXPECT_EQ(device.launched(Path::hopper) - before, on_hopper ? 1 : 0) << shape.rows << " x " << shape.cols;
  for (const auto& term : terms) ops.each("check", shape.rows, shape.cols, SubtractPlainly<T>{sums.view(), term, F});
  HostMatrix<float> left(shape.rows, shape.cols);
  ops.copy_out(View<const float>(sums), buffer(left));
  Index wrong = 0;
  for (Index row = 0; row < shape.rows; ++row) {
    for (Index col = 0; col < shape.cols; ++col)
      wrong += left(row, col) != static_cast<float>(small_integer(0, row, col)) ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0) << "form " << static_cast<int>(F) << ", " << sizeof(T) << " bytes, " << shape.rows << " x "
                      << shape.cols;
}

template <class T>
void expect_exact_in_every_form(Cuda& device, const Shape& shape) {
  const bool on_hopper = device.hopper() && shape.suits_hopper;
  expect_exact<Form::abt, T>(device, shape, on_hopper);
  expect_exact<Form::ab, T>(device, shape, on_hopper && std::same_as<T, bf16>);  // wgmma cannot transpose TF32
  expect_exact<Form::atb, T>(device, shape, on_hopper);
}

using Gemms = BackEnd;
using GemmsOnTheDevice = Gemms;
ON_EVERY_PATH(Gemms);
ON_THE_DEVICE(GemmsOnTheDevice);

TEST_P(Gemms, AreExactOnSmallShapes) {
  for (const Shape& shape : {Shape{1, 1, {1}}, Shape{129, 263, {333}}, Shape{70, 9, {5, 64, 131}},
                             Shape{9, 17, {5001}, false}, Shape{33, 130, std::vector<Index>(11, 19), false}}) {
    expect_exact_in_every_form<bf16>(device(), shape);
    expect_exact_in_every_form<float>(device(options(true)), shape);
  }
}

TEST_P(Gemms, AreExactOnManyTiles) {
  for (const Shape& shape : {Shape{2371, 4499, {201}}, Shape{1500, 3000, {700, 3}}}) {
    expect_exact_in_every_form<bf16>(device(), shape);
    expect_exact_in_every_form<float>(device(options(true)), shape);
  }
}

TEST_P(Gemms, AreExactOnWideTiles) {
  const Shape shape{2000, 4001, {3000, 1032}};
  const Factors<bf16> term{{nullptr, shape.rows, 4032, 4040}, {nullptr, shape.cols, 4032, 4040}};
  EXPECT_TRUE(detail::sm90::takes_wide_tiles<AddToSums<bf16>>(detail::Gemm<Form::abt, bf16>{{&term, 1}}, 132));
  expect_exact_in_every_form<bf16>(device(), shape);  // its rows straddle cache lines too
}

/// On Hopper each block takes more than six tiles, so that the barriers of its epilogue warps go through all their
/// phases.
TEST_P(Gemms, PlainOnesRoundTheExactResult) {
  constexpr std::size_t bytes = std::size_t{400} << 20;
  Cuda& own = device();
  CudaOperations ops(own, std::make_shared<detail::Arena>(own.memory().allocate("test", bytes), bytes));
  const auto check = [&]<Form F>(std::integral_constant<Form, F> /*form*/, Index rows, Index cols, Index k) {
    const auto a = ops.allocate<bf16>(rows, k);
    const auto b = F == Form::abt ? ops.allocate<bf16>(cols, k) : ops.allocate<bf16>(k, cols);
    const auto out = ops.allocate<bf16>(rows, cols);
    const auto sums = ops.allocate<float>(rows, cols);
    for (const auto& factor : {a, b}) {
      ops.map("poison", factor.rows(), factor.cols(), Constant<bf16>{NAN}, Store(factor.view()));
      ops.each("fill", factor.rows(), factor.cols(), FillFactor<bf16>{factor.view(), factor.rows(), false});
    }
    const Factors<bf16> term{a, b};
    const auto before = own.launched(Path::hopper);
    ops.product<F, bf16>("test", {&term, 1}, Store(out.view()));
    EXPECT_EQ(own.launched(Path::hopper) - before, own.hopper() ? 1 : 0);
    EXPECT_TRUE(detail::sm90::takes_wide_tiles<Store<bf16>>(detail::Gemm<F, bf16>{{&term, 1}}, 132));
    ops.map("clear", rows, cols, Constant<float>{0}, Store(sums.view()));
    ops.each("check", rows, cols, SubtractPlainly<bf16>{sums.view(), term, F});
    HostMatrix<float> found(rows, cols);
    HostMatrix<float> negated(rows, cols);
    ops.copy_out(View<const bf16>(out), buffer(found));
    ops.copy_out(View<const float>(sums), buffer(negated));
    const auto agree = [](float value, float other) { return value == -static_cast<float>(bf16(other)); };
    EXPECT_TRUE(std::ranges::equal(found.values, negated.values, agree)) << static_cast<int>(F);
  };
  check(std::integral_constant<Form, Form::abt>{}, 5601, 5299, 1601);
  check(std::integral_constant<Form, Form::ab>{}, 2000, 4001, 1603);
}

/// They take our kernel on Hopper. Elsewhere their operands are padded, or cuBLASLt is given their remainders apart.
TEST_P(Gemms, PlainOnesOfOddSizesMatchTheStrictOnes) {
  const auto outcome = [&]<class T>(T /*element*/) {
    auto model = make_model<T>(device(), Stack(linear(8, 1001, false), Residual(linear(1001, 1001, false))));
    model.set("0.weight", random_matrix(1001, 8, 1).values);
    model.set(model.weights().back().name, random_matrix(1001, 1001, 2).values);
    const auto x = random_matrix(300, 8, 3);
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, x, random_matrix(300, 1001, 4));
    const Plan plan = Trainer(model, Mean{}, Sgd{}).plan(x);
    const bool ours = std::same_as<T, bf16> && tuned_path() == Path::hopper;
    for (const char* name : {"linear + residual", "input gradient"})
      EXPECT_TRUE(runs_on(ours ? Path::hopper : Path::vendor, plan.launches, name));
    return std::pair(model.predict(x).values, gradients.get("0.weight"));
  };
  const auto [y, gradient] = outcome(bf16{});
  const auto [exact_y, exact_gradient] = outcome(float{});
  EXPECT_LT(relative_error(y, exact_y), 4e-3);
  EXPECT_LT(relative_error(gradient, exact_gradient), 4e-3);
}

TEST_P(Gemms, ThinOnesAreExactAtEveryRank) {
  constexpr std::size_t bytes = std::size_t{400} << 20;
  Cuda& own = device();
  CudaOperations ops(own, std::make_shared<detail::Arena>(own.memory().allocate("test", bytes), bytes));
  const auto filled = [&](Index rows, Index cols, Index seed) {
    auto tensor = ops.allocate<bf16>(rows, cols);
    ops.each("fill", rows, cols, FillFactor<bf16>{tensor.view(), seed, false});
    return tensor;
  };
  // The largest difference between a source and a GEMM.
  const auto error = [&](const auto& source, Index rows, Index cols, Factors<bf16> term, Form form) {
    const auto sums = ops.allocate<float>(rows, cols);
    ops.map("add up", rows, cols, source, Store(sums.view()));
    ops.each("check", rows, cols, SubtractPlainly<bf16>{sums.view(), term, form});
    HostMatrix<float> left(rows, cols);
    ops.copy_out(View<const float>(sums), buffer(left));
    return max_difference(left.values, std::vector<float>(left.values.size()));
  };
  for (const auto& [rows, cols, rank] : {std::array<Index, 3>{1, 3, 8},
                                         {4999, 9001, 16},
                                         {9001, 4999, 32},
                                         {3000, 701, 40},
                                         {130, 20001, 48},
                                         {2049, 2050, 64},
                                         {300, 300, 72}}) {
    const auto matrix = filled(rows, cols, 1);
    const auto left = filled(rows, rank, 2);
    const auto right = filled(rank, cols, 3);
    const auto by_rows = ops.allocate<bf16>(rows, rank);
    const auto before = own.launched(Path::hopper);
    const auto both = ops.thin_products<bf16>("test", {matrix, left, false, right, by_rows.view()});
    const auto alone = ops.thin_products<bf16>("test", {matrix, left, true});
    EXPECT_EQ(own.launched(Path::hopper) > before, own.hopper() && rank <= 64);
    EXPECT_EQ(error(both.source(), cols, rank, {matrix, left}, Form::atb), 0) << rank;
    EXPECT_EQ(error(alone.source(), rank, cols, {left, matrix}, Form::atb), 0) << rank;
    // These are rounded to bf16, and stay below 4096.
    EXPECT_LE(error(Read<bf16>{by_rows}, rows, rank, {matrix, right}, Form::abt), cols < 9 ? 0 : 8) << rank;
  }
}

TEST_P(GemmsOnTheDevice, ARaggedWeightGradientGoesThroughScratch) {
  const auto path = [&](Index out) {
    auto model = make_model<bf16>(device(), linear(256, out, false));
    const Plan plan = Trainer(model, Mean{}, AdamW{}, {.sink = SinkMode::materialise})
                          .plan(Buffer<const float>{nullptr, 9000, 256, 256});
    return std::ranges::find(plan.launches, "gradient", &Launch::name)->path;
  };
  EXPECT_EQ(path(264), Path::vendor);
  EXPECT_EQ(path(265), Path::portable);
}

TEST_P(Gemms, StochasticRoundingKeepsNan) {
  auto model = make_model<bf16>(device(), Linear<>({.in = 64, .out = 64, .bias = false}));
  Trainer(model, Mean{}, Poison{}).step(random_matrix(1, 64, 1));
  EXPECT_TRUE(std::ranges::all_of(model.get("weight"), [](float value) { return std::isnan(value); }));
}

TEST_P(Gemms, EveryPathRoundsAnUpdateAlike) {
  const auto updated = [&](SinkMode sink) {
    auto model = make_model<bf16>(device(), Linear<256, 256>({.bias = false}));
    Trainer trainer(model, Mean{}, AdamW{}, {.sink = sink});
    for (int step = 0; step < 3; ++step) trainer.step(random_matrix(1, 256, step));  // one row: exact gradients
    return all_weights(model);
  };
  EXPECT_EQ(updated(SinkMode::apply), updated(SinkMode::materialise));
}

}  // namespace
}  // namespace laminate::test
