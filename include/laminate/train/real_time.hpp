#pragma once
/// Predictions on the CPU that allocate nothing and take no lock.

#include <atomic>
#include <laminate/runtime/tape.hpp>
#include <laminate/train/model_core.hpp>
#include <list>

namespace laminate::detail {

/// One batch shape's forward pass, on a tape. Each thread that may call at once has its own copy, with its own memory.
template <Device D, PrecisionPolicy P>
class RealTimePass {
  using T = typename P::Compute;

public:
  using Ctx = Context<D, P>;
  using Input = InputBuffer<typename D::Operations, T>;
  using Output = OutputBuffer<typename D::Operations, T>;

  RealTimePass(ModelCore<D, P>& model, const BatchBuffers<Ctx>& buffers, Inference<Ctx> net, const Plan& plan,
               int threads)
      : inputs_(buffers.inputs), length_(buffers.options.length), revision_(model.revision()) {
    require(threads > 0, "threads must be positive, but is ", threads);
    require(is_plain(buffers.options), "of the batch's options, a real-time prediction takes only the length");
    require(plan.host_scalars.empty(),
            "a real-time prediction would keep a HostScalar's value for ever: use a DeviceScalar");
    const Launch* host = plan.host_work();
    if (host != nullptr) throw Error(reason_for(*host) + ", so it cannot run in real time");
    for (int thread = 0; thread < threads; ++thread) copies_.emplace_back(model, buffers, net, plan.working_bytes);
  }

  bool takes(std::span<const Input> inputs, const BatchOptions& options) const {
    const auto alike = [](const Input& a, const Input& b) {
      return a.rows == b.rows && a.cols == b.cols && a.floating == b.floating;
    };
    return options.length == length_ && is_plain(options) && std::ranges::equal(inputs, inputs_, alike);
  }

  /// The buffers have yet to be checked, but for the inputs' shapes.
  void run(ModelCore<D, P>& model, std::span<const Input> inputs, std::span<const Output> outputs) {
    model.device();  // throws if it is gone
    require(model.revision() == revision_, "the model's weights have changed their form since prepare_real_time");
    require(!model.weights().any_sorted(),
            "the model cannot run while for_each is visiting a weight that is stored fused");
    require(model.weights().lagging().trainer == nullptr, "a trainer's update is lagging: call its finish() first");
    const auto free = std::find_if(copies_.begin(), copies_.end(),
                                   [](Copy& copy) { return !copy.busy.test_and_set(std::memory_order_acquire); });
    require(free != copies_.end(), "more threads are predicting than the ", copies_.size(), " that were prepared for");
    const std::unique_ptr<std::atomic_flag, Release> held(&free->busy);
    const Override alone(real_time, true);
    free->run(inputs, outputs);
  }

private:
  struct Release {
    void operator()(std::atomic_flag* flag) const { flag->clear(std::memory_order_release); }
  };

  class Copy {
  public:
    Copy(ModelCore<D, P>& model, const BatchBuffers<Ctx>& buffers, Inference<Ctx> net, std::size_t bytes)
        : driver_(model.device(),
                  std::make_shared<Arena>(model.device().memory().allocate("a real-time prediction", bytes), bytes),
                  model.weights(), &note_) {
      BatchOf<Ctx> batch = stage_batch(driver_.ops(), model.weights(), buffers);
      for (const auto& input : batch.inputs)
        places_.push_back(input.values ? Place(input.values) : input.reals ? Place(input.reals) : Place(input.tokens));
      const auto recording = driver_.ops().record(tape_);
      outputs_ = views_of(model.infer(driver_, net, batch));
    }

    void run(std::span<const Input> inputs, std::span<const Output> outputs) {
      check_outputs<typename D::Operations, T>(outputs_, outputs, "the output", false);
      for (auto place = places_.begin(); const Input& input : inputs) {
        require(input.data != nullptr, "the input is a null pointer");
        const auto [data, stride] = *place++;
        input.copy_to(driver_.ops(), data, input.floating ? stride : input.cols);
      }
      tape_.replay();
      for (auto from = outputs_.begin(); const Output& output : outputs) output.copy_from(driver_.ops(), *from++);
      note_.raise();
    }

    std::atomic_flag busy;

  private:
    /// Where an input goes in the arena.
    struct Place {
      void* data;
      Index stride;

      template <Scalar Own>
      explicit Place(const Tensor<Own>& tensor) : data(tensor.view().data), stride(tensor.view().stride) {}
    };

    FaultNote note_{};
    Driver<D, P> driver_;
    Tape tape_;
    std::vector<Place> places_;
    std::vector<View<const T>> outputs_;
  };

  static bool is_plain(const BatchOptions& options) {
    return !given(options.positions) && !given(options.lengths) && !given(options.initial_state) &&
           !given(options.final_state) && options.micro_batches == 1 && options.depth == 0 && options.documents == 1;
  }

  std::vector<Input> inputs_;  // for their shapes
  Index length_;
  int revision_;
  std::list<Copy> copies_;
};

}  // namespace laminate::detail
