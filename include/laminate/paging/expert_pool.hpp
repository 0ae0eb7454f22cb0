#pragma once

#include <laminate/paging/expert_slots.hpp>
#include <laminate/train/trainer.hpp>

namespace laminate {

namespace detail {
struct PoolAccess;
}  // namespace detail

struct PoolOptions {
  Index cache = dynamic;           ///< how many experts pinned host memory has room for, at least 2; by default, all
  std::filesystem::path folder{};  ///< scratch for the others; checkpoints do not depend on it
  Index most_passes = 1;           ///< the greatest depth of a Loop around the experts
  Index tenure = 5;                ///< steps that an expert stays resident before it may be evicted
  double margin = 1.1;             ///< an absent expert needs this multiple of a resident's demand to evict it
};

/// Since the pool was made.
struct PoolCounts {
  Index paged = 0;  ///< experts that `page` brought to the device
  Index reads = 0;  ///< files
  Index writes = 0;
};

/// Gives an Experts layer more experts than the device holds. Call `page` before each step. An expert's weights and
/// moments move together between the device, pinned host memory and the disk, and are frozen while it is away.
///
/// The slots start as experts 0, 1, …; the others start from the model's seed. Add the trainer's groups first.
template <AnyModel M, Loss L, UpdateRule Rule>
class ExpertPool {
  static_assert(!detail::is_eight_bit<Rule>, "an ExpertPool cannot page EightBit moments");

public:
  /// `layer` is the model's own, from model.net(). The trainer must outlive the pool.
  template <Index Width, Index Hidden>
  ExpertPool(Trainer<M, L, Rule>& trainer, const Experts<Width, Hidden>& layer, const PoolOptions& options = {})
      : trainer_(checked(trainer, options, layer.options().experts)),
        options_(options),
        slots_(detail::engine_of(trainer.model()), detail::core_of(trainer).optimizer().moments(), layer,
               options.most_passes),
        store_(
            device(), slots_.format(), layer.options().experts,
            std::min(options.cache == dynamic ? INT64_MAX : options.cache, std::max<Index>(layer.options().experts, 2)),
            options.folder) {
    roster_.residents.resize(static_cast<std::size_t>(layer.options().resident));
    roster_.loaded_at.resize(static_cast<std::size_t>(layer.options().experts));
    std::iota(roster_.residents.begin(), roster_.residents.end(), 0);
    slots_.assign(roster_.residents);
    create_absent(detail::stream_of(trainer.model().options().seed, detail::RandomStream::absent_experts)
                      .fork(layer.gate_up.slot()));
  }

  ExpertPool(const ExpertPool&) = delete;
  ExpertPool& operator=(const ExpertPool&) = delete;

  ~ExpertPool() {
    try {
      slots_.wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed copies nothing more
    }
  }

  Trainer<M, L, Rule>& trainer() const { return trainer_; }
  Index size() const { return std::ssize(roster_.loaded_at); }

  /// By slot.
  const std::vector<Index>& residents() const { return roster_.residents; }

  /// How often `page` has been called.
  Index steps() const { return roster_.steps; }
  PoolCounts counts() const { return {paged_, store_.reads(), store_.writes()}; }

  /// Chooses the next step's resident experts from the layer's inputs in the last step, and so waits for that step. The
  /// copies are asynchronous: the next step waits for the weights at their first use, and for the moments at the
  /// update.
  void page() {
    require(!device().capturing(), "a pool cannot page inside a graph capture");
    const std::vector<double> want = slots_.want([&] {
      settle();
      store_.write_ahead();
    });
    if (roster_.steps == 0) {
      start_with(want);
    } else if (!want.empty()) {
      move(roster_.choose(want, options_.tenure, options_.margin), Reason::demand);
    }
    if (++roster_.steps % key_period == 0) slots_.renew_keys(0, std::ssize(residents()));
  }

  /// The same, but chooses from `inputs`, [rows, width]. Use it before a first step, which has no earlier inputs.
  template <Matrix Inputs>
  void page(const Inputs& inputs) {
    slots_.set_samples(detail::read_only(inputs));
    page();
  }

  /// A copy of an expert's "gate_proj", "up_proj" or "down_proj", wherever that is.
  template <Floating T = typename M::Real>
  std::vector<T> get(Index expert, const std::string& matrix) {
    std::vector<T> values;
    visit(expert, matrix,
          [&](const WeightInfo& weight, auto view, Index) { values = detail::download<T>(device(), weight, view); });
    return values;
  }

  /// Overwrites one of those matrices, and recomputes the expert's key (see KeyWork).
  template <std::ranges::contiguous_range Values>
  void set(Index expert, const std::string& matrix, const Values& values) {
    visit(expert, matrix, [&](const WeightInfo& weight, auto view, Index slot) {
      detail::upload(device(), weight, std::span<const std::ranges::range_value_t<Values>>(values), view);
      slots_.refresh(slot);
      slots_.renew_keys(slot, 1);
    });
  }

private:
  friend detail::PoolAccess;

  using Slots = detail::ExpertSlots<typename M::DeviceType, typename M::Policy>;
  using Move = detail::Move;

  /// Why experts move. Only `demand` starts an expert's tenure and counts as paging. With `visit`, the keys of evicted
  /// experts are not recomputed.
  enum class Reason : std::uint8_t { demand, creation, visit };

  /// The residents' keys are recomputed once in this many steps.
  static constexpr Index key_period = 8;

  static auto& checked(Trainer<M, L, Rule>& trainer, const PoolOptions& options, Index experts) {
    require(!trainer.model().device().plans_only(), "this device only plans, so it cannot hold an ExpertPool");
    require(trainer.options().ranks == nullptr, "an ExpertPool cannot be shared among ranks");
    require(options.cache == dynamic || options.cache >= 2, "the pool's cache must hold at least 2 experts, but is ",
            options.cache);
    require(options.cache == dynamic || options.cache >= experts || !options.folder.empty(), "a cache of ",
            options.cache, " leaves some of the ", experts, " experts on the disk, so the pool needs a folder");
    checked_extent("most_passes", dynamic, options.most_passes);
    checked_extent("the tenure", dynamic, options.tenure);
    require(options.margin >= 1, "the pool's margin must be at least 1, but is ", options.margin);
    detail::core_of(trainer).allocate_moments();
    require(detail::core_of(trainer).optimizer().moments().offloaded().empty(),
            "an ExpertPool needs the moments on the device when it is made: make it first, or with fewer residents");
    return trainer;
  }

  auto& device() const { return trainer_.model().device(); }

  void settle() {
    slots_.wait();
    store_.settle();
  }

  /// Each move needs two host pages, one out and one in, so a small cache does the moves in rounds. If a file read or
  /// write fails, every slot still holds a complete expert.
  void move(const std::vector<Move>& moves, Reason reason) {
    const auto round = static_cast<std::size_t>(store_.pages() >= size() ? size() : store_.pages() / 2);
    for (std::size_t first = 0; first < moves.size(); first += round) {
      settle();
      std::vector<typename Slots::Swap> swaps;
      for (const auto [slot, arriving] : std::span(moves).subspan(first, std::min(round, moves.size() - first))) {
        std::byte* in = store_.fetch(arriving);
        swaps.push_back({slot, roster_.resident(slot), arriving, store_.reserve(roster_.resident(slot)), in});
      }
      slots_.exchange(swaps, reason != Reason::visit);
      for (const auto& swap : swaps) {
        roster_.residents[static_cast<std::size_t>(swap.slot)] = swap.arriving;
        store_.changed(swap.leaving);
        store_.arrived(swap.arriving);
        if (reason != Reason::demand) continue;
        roster_.loaded_at[static_cast<std::size_t>(swap.arriving)] = roster_.steps + 1;
        ++paged_;
      }
    }
  }

  /// Initialises the absent experts: each borrows a slot, where its weights are drawn. Its key is computed on eviction.
  void create_absent(RandomKey key) {
    const Index slots = std::ssize(residents());
    const Index used = std::min(slots, size() - slots);
    std::vector<Move> moves;
    for (Index next = slots; next < size(); moves.clear()) {
      while (std::ssize(moves) < used && next < size()) moves.push_back({std::ssize(moves), next++});
      move(moves, Reason::creation);
      settle();
      for (const auto [slot, expert] : moves) slots_.draw(slot, key.fork(expert));
    }
    for (Index slot = 0; slot < used; ++slot) moves.push_back({slot, slot});
    move(moves, Reason::creation);
    slots_.renew_keys(0, slots);
  }

  /// Before the first step, fills the slots with the experts in order of demand. Without samples, the residents stay.
  /// They also stay if no expert is absent, so that slot i holds expert i and the model is valid without its pool.
  void start_with(const std::vector<double>& want) {
    const std::vector<Index> ranking = detail::Roster::ranking(want);
    for (Index slot = 0; std::ssize(ranking) > std::ssize(residents()) && slot < std::ssize(residents()); ++slot) {
      const Index expert = ranking[static_cast<std::size_t>(slot)];
      if (roster_.resident(slot) == expert) continue;
      if (roster_.holds(expert)) {
        const Index stand_in = *std::ranges::find_if(ranking, [&](Index other) { return !roster_.holds(other); });
        move({Move{roster_.slot_of(expert), stand_in}}, Reason::visit);
      }
      move({Move{slot, expert}}, Reason::visit);
      ++paged_;
    }
    for (const Index expert : residents()) roster_.loaded_at[static_cast<std::size_t>(expert)] = 1;
  }

  /// Calls `use` with a device view of one of an expert's matrices. An absent expert borrows slot 0 meanwhile.
  template <detail::Callable<const WeightInfo&, View<typename M::Policy::Master>, Index> Use>
  void visit(Index expert, const std::string& matrix, const Use& use) {
    require(expert >= 0 && expert < size(), "there is no expert ", expert, " in a pool of ", size());
    const bool down = matrix == "down_proj";
    require(down || matrix == "gate_proj" || matrix == "up_proj",
            "an expert has gate_proj, up_proj and down_proj, but no ", matrix);
    const bool absent = !roster_.holds(expert);
    const Index slot = absent ? 0 : roster_.slot_of(expert);
    const Index owner = roster_.resident(slot);
    if (absent) move({Move{slot, expert}}, Reason::visit);
    const auto give_back = [&] {
      if (absent) move({Move{slot, owner}}, Reason::visit);
    };
    settle();
    const auto view = slots_.matrix(down ? 1 : 0, slot);
    WeightInfo weight{matrix, {down ? view.rows : view.rows / 2, view.cols}, "", 0, {}};
    if (!down) weight.place = detail::gate_and_up(0)[matrix == "up_proj" ? 1 : 0].place;
    try {
      use(weight, view, slot);
    } catch (const Error&) {
      give_back();
      throw;
    }
    give_back();
  }

  Trainer<M, L, Rule>& trainer_;
  PoolOptions options_;
  Slots slots_;
  detail::ExpertStore<typename M::Policy> store_;
  detail::Roster roster_;
  Index paged_ = 0;
};

namespace detail {

struct PoolAccess {
  /// A pool's slots, store and roster, once the device has finished with them.
  template <AnyModel M, Loss L, UpdateRule Rule>
  static auto parts(ExpertPool<M, L, Rule>& pool) {
    pool.device().synchronize();
    pool.settle();
    return std::tie(pool.slots_, pool.store_, pool.roster_);
  }
};

}  // namespace detail

}  // namespace laminate
