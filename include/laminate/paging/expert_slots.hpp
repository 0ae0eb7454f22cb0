#pragma once

#include <laminate/layers/moe/experts.hpp>
#include <laminate/optim/moments.hpp>
#include <laminate/paging/expert_demand.hpp>
#include <laminate/paging/expert_roster.hpp>
#include <laminate/paging/expert_store.hpp>
#include <laminate/runtime/page_copy.hpp>
#include <laminate/train/engine.hpp>

namespace laminate::detail {

/// For `each` over one element: gives a slot to another expert.
struct ReassignSlot {
  View<Token> experts;
  View<Token> slots;
  Index slot, leaving, arriving;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    slots(0, leaving) = -1;
    slots(0, arriving) = static_cast<Token>(slot);
    experts(0, slot) = static_cast<Token>(arriving);
  }
};

/// The device's side of an ExpertPool: the slots of an Experts layer, their moments, and the experts' keys.
template <Device D, PrecisionPolicy P>
class ExpertSlots {
public:
  using Master = typename P::Master;
  using R = typename P::Real;
  using Field = typename ExpertFormat<P>::Field;

  /// A slot's leaving and arriving experts, and their pages.
  struct Swap {
    Index slot;
    Index leaving;
    Index arriving;
    std::byte* out = nullptr;
    std::byte* in = nullptr;
  };

  template <Index Width, Index Hidden>
  ExpertSlots(StepEngine<D, P>& engine, const Moments<P>& moments, const Experts<Width, Hidden>& layer,
              Index most_passes)
      : engine_(engine),
        moments_(moments),
        ops_(engine.operations()),
        matrices_(slots_of(layer, engine.weights())),
        format_(layer.in(), layer.options().hidden, {moments[matrices_[0]].size(), moments[matrices_[1]].size()}),
        residency_(std::make_shared<Residency<R>>()) {
    require(!handle(0).residency, engine.weights()[matrices_[0]].name, " already has an ExpertPool");
    const auto& sizes = layer.options();
    const Index samples = most_passes * (2 * samples_per_pass - 1);
    *residency_ = {make<Token>(1, sizes.resident), make<Token>(1, sizes.experts), make<R>(samples, sizes.width),
                   make<Token>(1, 1), &moments};
    key_work_ = {handle(0).dense.master,
                 residency_->residents(),
                 sizes.hidden,
                 0,
                 make<R>(sizes.experts, sizes.width).view(),
                 make<R>(sizes.resident, sizes.hidden).view(),
                 make<R>(sizes.resident * ceil_div(sizes.hidden, demand_band), sizes.width).view()};
    const Index bands = ceil_div(samples, demand_band) + 1;
    const Tensor<R> totals(kept_.emplace_back(engine.device().host_visible(tensor_bytes<R>(bands, 2 * sizes.experts))),
                           bands, 2 * sizes.experts);
    const auto master = [&](const Parameter& parameter) { return engine.weights().master(parameter.slot()); };
    ballot_ = {residency_->samples,
               residency_->sample_count.view().data,
               master(layer.router),
               master(layer.offset),
               master(layer.gate),
               key_work_.keys,
               sizes.top,
               make<R>(samples, 2 * sizes.experts).view(),
               make<R>(samples, 2 * sizes.experts).view(),
               totals.view()};
    set_samples(Buffer<const R>{});
    handle(0).residency = handle(1).residency = residency_;
    engine.revise();
  }

  ExpertSlots(const ExpertSlots&) = delete;
  ExpertSlots& operator=(const ExpertSlots&) = delete;

  ~ExpertSlots() {
    handle(0).residency = handle(1).residency = nullptr;
    engine_.revise();
  }

  const ExpertFormat<P>& format() const { return format_; }
  View<R> keys() const { return key_work_.keys; }
  Index most_samples() const { return residency_->samples.rows(); }

  /// Returns once all copies and keys are done; the step may still be running.
  void wait() { ops_.streams().wait_on_host(residency_->settled); }

  /// Overwrites the slot-to-expert and expert-to-slot tables. It copies no weights.
  void assign(const std::vector<Index>& residents) {
    std::vector<Index> slots(static_cast<std::size_t>(keys().rows), -1);
    for (Index slot = 0; const Index expert : residents) slots[static_cast<std::size_t>(expert)] = slot++;
    ops_.copy_in(buffer(residents, 1, std::ssize(residents)), residency_->experts.view());
    ops_.copy_in(buffer(std::as_const(slots), 1, std::ssize(slots)), residency_->slots.view());
  }

  template <Floating From>
  void set_samples(Buffer<const From> inputs) {
    require(inputs.rows == 0 || inputs.cols == keys().cols, "the samples have width ", inputs.cols,
            ", but the experts take ", keys().cols);
    require(inputs.rows == 0 || inputs.data != nullptr, "the samples are a null pointer");
    require(inputs.rows <= most_samples(), "there are ", inputs.rows, " samples, but most_passes makes room for ",
            most_samples());
    if (inputs.rows > 0) ops_.copy_in(inputs, residency_->samples.view().slice_rows(0, inputs.rows));
    ops_.each("count samples", 1, 1,
              Assign<Token>{residency_->sample_count.view().data, static_cast<Token>(inputs.rows)});
  }

  View<R> samples() const {
    Token count = 0;
    engine_.device().copy_bytes(&count, ballot_.count, sizeof count);
    return residency_->samples.view().slice_rows(0, count);
  }

  /// Each expert's demand. Queues the scoring kernels after the step, runs `meanwhile` on the host, and synchronises.
  template <Callable Work>
  std::vector<double> want(const Work& meanwhile) {
    ops_.streams().wait(residency_->settled);
    hold_ballot(ops_, ballot_);
    meanwhile();
    engine_.device().synchronize();
    return wants(ballot_.totals);
  }

  /// Queues the swaps. All weights go first, since forward needs them; the moments follow while it runs.
  void exchange(std::span<const Swap> swaps, bool renews_keys) {
    require(format_.fields().size() == 2 + moments_[matrices_[0]].size() + moments_[matrices_[1]].size(),
            "the experts have more moments than when their pool was made; set the rule and unfreeze them before that");
    inbound([&] {
      for (const Swap& own : swaps) {
        if (renews_keys) renew(own.slot, 1);
        ops_.each(
            "reassign slot", 1, 1,
            ReassignSlot{residency_->experts.view(), residency_->slots.view(), own.slot, own.leaving, own.arriving});
      }
    });
    const std::span fields(format_.fields());
    for (const Swap& own : swaps) {
      for (std::size_t matrix = 0; matrix < 2; ++matrix) copy(own, fields.subspan(matrix, 1));
      inbound([&] { refresh(own.slot); });
    }
    inbound([&] { ops_.streams().record(residency_->weights_arrived); });
    for (const Swap& own : swaps) copy(own, fields.subspan(2));
    inbound([&] { ops_.streams().record(residency_->settled); });
  }

  /// Recomputes the keys of `count` slots on the inbound stream, overlapping the next forward pass.
  void renew_keys(Index first, Index count) {
    inbound([&] {
      renew(first, count);
      ops_.streams().record(residency_->settled);
    });
  }

  /// One of a slot's two matrices. Call `refresh` after changing it.
  View<Master> matrix(int which, Index slot) const { return block(handle(which).dense.master.view(), slot); }

  void draw(Index slot, RandomKey key) {
    for (int which = 0; which < 2; ++which)
      draw_values(ops_, engine_.weights()[matrices_[static_cast<std::size_t>(which)]].parameter.init(), key.fork(which),
                  matrix(which, slot));
    refresh(slot);
  }

  void refresh(Index slot) {
    engine_.note_write();
    for (const int own : matrices_) {
      const Index rows = engine_.weights().master(own).rows / residency_->experts.cols();
      engine_.weights().refresh_copy(ops_, own, slot * rows, rows);
    }
  }

private:
  template <Index Width, Index Hidden>
  static std::array<int, 2> slots_of(const Experts<Width, Hidden>& layer, const Weights<P>& weights) {
    for (const Parameter* own : {&layer.gate_up, &layer.down, &layer.router, &layer.offset, &layer.gate}) {
      require(own->slot() < weights.size() && weights[own->slot()].parameter.rows() == own->rows() &&
                  weights[own->slot()].parameter.cols() == own->cols(),
              "the pool's Experts layer is not that of the trainer's model");
    }
    return {layer.gate_up.slot(), layer.down.slot()};
  }

  auto& handle(int which) const { return engine_.weights().handle(matrices_[static_cast<std::size_t>(which)]); }

  template <Floating T>
  View<T> block(View<T> all, Index slot) const {
    const Index rows = all.rows / residency_->experts.cols();
    return all.slice_rows(slot * rows, rows);
  }

  template <Scalar T>
  Tensor<T> make(Index rows, Index cols) {
    return {kept_.emplace_back(engine_.device().memory().allocate("an expert pool", tensor_bytes<T>(rows, cols))), rows,
            cols};
  }

  /// Runs `work` on the inbound stream. Nobody waits for its fence: the residency's events order it.
  template <Callable Work>
  void inbound(const Work& work) {
    static_cast<void>(ops_.streams().fork(Stream::inbound, work));
  }

  void renew(Index first, Index count) {
    KeyWork<Master> work = key_work_;
    work.first = first;
    detail::renew_keys(ops_, work, count);
  }

  void copy(const Swap& swap, std::span<const Field> fields) {
    const auto pages = [&](std::byte* host) {
      std::vector<Page> result;
      for (const Field& field : fields) {
        const auto& moments = moments_[matrices_[static_cast<std::size_t>(field.matrix)]];
        result.push_back(field.moment < 0
                             ? page_of(matrix(field.matrix, swap.slot), host + field.offset)
                             : page_of(block(moments[static_cast<std::size_t>(field.moment)].view(), swap.slot),
                                       host + field.offset));
      }
      return result;
    };
    static_cast<void>(swap_pages(ops_, pages(swap.out), pages(swap.in)));
  }

  StepEngine<D, P>& engine_;
  const Moments<P>& moments_;
  typename D::Operations ops_;
  std::array<int, 2> matrices_;  // the model's slots of gate_up and down
  ExpertFormat<P> format_;
  std::shared_ptr<Residency<R>> residency_;
  std::vector<Allocation> kept_;
  KeyWork<Master> key_work_{};
  Ballot<Master> ballot_{};
};

}  // namespace laminate::detail
