/// A Predictor on the CPU, from several threads and without the heap.

#include <laminate/networks.hpp>
#include <thread>

#include "support/back_end.hpp"

// glibc lets a program put its own functions in front of the heap's. These two serve `new` and Eigen.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)
static thread_local int heap_calls = 0;
extern "C" {
void* __libc_malloc(std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);

void* malloc(std::size_t bytes) noexcept {
  ++heap_calls;
  return __libc_malloc(bytes);
}

void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  ++heap_calls;
  return __libc_memalign(alignment, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)

namespace laminate::test {
namespace {

auto small_classifier() { return Stack(linear(37, 203), Gelu{}, LayerNorm<203>(), linear(203, 10)); }

TEST(RealTime, GivesTheOrdinaryResultWithoutTheHeap) {
  Cpu cpu({.poison = true});
  const auto check = [&](auto model, const auto& first, const auto& input, double tolerance) {
    Predictor predictor(model);
    predictor.prepare_real_time(first);
    const int before = heap_calls;
    const auto expected = model.predict(input);
    EXPECT_GT(heap_calls, before);
    HostMatrix<float> found(expected.rows, expected.cols);
    std::thread([&] {
      const int at_start = heap_calls;
      predictor.predict(input, found);
      EXPECT_EQ(heap_calls, at_start);
    }).join();
    EXPECT_LT(relative_error(found.values, expected.values), tolerance) << input.rows;
  };
  for (const Index rows : {1, 500}) {
    check(make_model(cpu, small_classifier()), random_matrix(rows, 37, 1), random_matrix(rows, 37, 2), 1e-6);
    check(make_model<bf16>(cpu, small_classifier()), random_matrix(rows, 37, 1), random_matrix(rows, 37, 2), 2e-3);
  }
  const Stack images(ImageInput<3>({.height = 9, .width = 9}), Conv2d<3, 8>(), BatchNorm<8>(), MaxPool2d(), MeanPool());
  check(make_model(cpu, images), random_matrix(2, 243, 1), random_matrix(2, 243, 2), 1e-6);
}

TEST(RealTime, AFewRowsAgreeWithTheSameRowsOfALargeBatch) {
  Cpu cpu;
  auto model = make_model(cpu, small_classifier());
  const auto x = random_matrix(50, 37, 1);
  auto expected = model.predict(x).values;
  expected.resize(std::size_t{3} * 10);
  EXPECT_LT(relative_error(model.predict(buffer(x.values.data(), 3, 37)).values, expected), 1e-6);
}

TEST(RealTime, SeesNewWeightsAndThreadsDoNotMeet) {
  Cpu cpu;
  auto model = make_model(cpu, small_classifier());
  Predictor predictor(model);
  Predictor plain(model);
  const auto row = random_matrix(1, 37, 0);
  predictor.prepare_real_time(row, /*threads=*/4);
  model.set("3.bias", std::vector<float>(10, 5));
  std::vector<HostMatrix<float>> expected;
  for (const int seed : {0, 1, 2, 3}) expected.push_back(model.predict(random_matrix(1, 37, seed)));
  std::vector<std::jthread> threads;
  for (const int seed : {0, 1, 2, 3}) {
    threads.emplace_back([&, seed] {
      const auto x = random_matrix(1, 37, seed);
      HostMatrix<float> y(1, 10);
      for (int call = 0; call < 600; ++call) {
        (call % 3 == 0 ? plain : predictor).predict(x, y);
        ASSERT_EQ(y.values, expected[seed].values);
      }
    });
  }
}

TEST(RealTime, NamesWhatItCannotDo) {
  Cpu cpu;
  auto attending = make_model(cpu, Attention<>({.width = 8, .heads = 2}));
  EXPECT_TRUE(throws([&] { Predictor(attending).prepare_real_time(random_matrix(4, 8, 1), 1, {.length = 4}); },
                     {"real-time", "attention"}));
  auto model = make_model(cpu, Embedding<9, 4>());
  Predictor predictor(model);
  HostMatrix<Token> tokens(1, 2, 3);
  EXPECT_TRUE(throws([&] { predictor.prepare_real_time(tokens, 0); }, {"threads"}));
  EXPECT_TRUE(
      throws([&] { predictor.prepare_real_time(tokens, 1, {.positions = buffer(tokens)}); }, {"only the length"}));
  predictor.prepare_real_time(tokens);
  HostMatrix<float> y(2, 4);
  HostMatrix<float> wrong(2, 5);
  EXPECT_TRUE(throws([&] { predictor.predict(tokens, wrong); }, {"[2, 5]"}));
  tokens(0, 1) = 9;
  EXPECT_TRUE(throws([&] { predictor.predict(tokens, y); }, {"token 9"}));
  tokens(0, 1) = 8;
  predictor.predict(tokens, y);
  EXPECT_EQ(y(1, 3), model.get("weight").back());
}

}  // namespace
}  // namespace laminate::test
