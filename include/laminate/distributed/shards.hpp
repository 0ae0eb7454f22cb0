#pragma once

#include <deque>
#include <laminate/distributed/bucket.hpp>
#include <laminate/distributed/exchange.hpp>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/report.hpp>
#include <laminate/params/weights.hpp>

namespace laminate::detail {

/// One step of data parallelism with a sharded optimizer. Gradients are reduce-scattered in buckets while backward goes
/// on. Once each rank has updated its shards, the weights are all-gathered in buckets too.
///
/// Buckets depend on the weights' shapes and order alone, so ranks whose batches differ still make the same calls.
template <Device D, PrecisionPolicy P>
class Shards {
public:
  using Gradient = detail::Gradient<typename P::Compute>;
  using Consumer = std::function<void(int slot, const Gradient& shard)>;

  Shards(const D& device, typename D::Operations& ops, Weights<P>& weights, Ranks& ranks,
         const ExchangeOptions& options, Consumer consumer)
      : ops_(ops),
        weights_(weights),
        ranks_(ranks),
        exchange_(device, ops, ranks),
        narrow_(options.narrow),
        bucket_size_(options.bucket_size_for(ranks.size())),
        consumer_(std::move(consumer)) {}

  void sum_targets(Totals* totals) {
    exchange_.sum("sums the targets over the ranks", &totals->targets[0].rows, 2 * std::size(totals->targets));
  }
  void sum_loss_and_norm(Totals* totals) {
    exchange_.sum("sums the loss and the norm over the ranks", &totals->loss, 3 + most_terms);
  }

  /// Starts a round, in which each weight's gradient is scattered once. The consumer gets this rank's shard, which may
  /// be empty, of the sum over the rounds from the `first` to the `last`.
  void begin_round(bool first, bool last) {
    first_round_ = first;
    last_round_ = last;
    delivered_ = 0;
  }

  void scatter(int slot, const Gradient& gradient) {
    const auto scope = ops_.log().scope(weights_[slot].name);
    Tensor<R>& dense = dense_[slot] = gradient.dense;
    if (!dense || dense.view().stride != padded_stride<R>(gradient.cols)) {
      dense = ops_.template allocate<R>(gradient.rows, gradient.cols);
      gradient.add_to(ops_, dense.view(), true);
    }
    fill(gradients_, slot, [&](Bucket full) { start_scatter(std::move(full)); });
  }

  /// Ends a round: sends the bucket that is still open, and waits for all.
  void end_round() {
    if (gradients_.size() > 0) start_scatter(std::exchange(gradients_, Bucket(ranks_.size())));
    while (!scattering_.empty()) finish_scatter();
  }

  void gather(int slot) {
    const auto scope = ops_.log().scope(weights_[slot].name);
    fill(updated_, slot, [&](Bucket full) { start_gather(std::move(full)); });
  }

  void finish_gathers() {
    if (updated_.size() > 0) start_gather(std::exchange(updated_, Bucket(ranks_.size())));
    while (!gathering_.empty()) finish_gather();
  }

private:
  using R = typename P::Real;
  using Master = typename P::Master;
  using Narrow = typename P::Compute;

  /// Of each kind. Two keep the network busy while the stream waits for a third.
  static constexpr std::size_t most_in_flight = 2;

  struct InFlight {
    Bucket bucket;
    Allocation whole;  ///< empty for a weight that is gathered in place
    Allocation own{};  ///< of a reduce-scatter
    typename Exchange<D>::Pending pending{};
  };

  template <Floating T>
  static T* as(const Allocation& memory) {
    return reinterpret_cast<T*>(memory.get());
  }

  /// Adds a weight to the `open` bucket, and sends that once it is full. One that would fill a bucket goes alone.
  void fill(Bucket& open, int slot, FunctionRef<void(Bucket)> send) const {
    const Parameter& parameter = weights_[slot].parameter;
    Bucket alone(ranks_.size());
    alone.add(slot, parameter.rows(), parameter.cols());
    if (alone.size() >= bucket_size_) return send(std::move(alone));
    open.add(slot, parameter.rows(), parameter.cols());
    if (open.size() >= bucket_size_) send(std::exchange(open, Bucket(ranks_.size())));
  }

  void start_scatter(Bucket bucket) {
    narrow_ ? start_scatter_as<Narrow>(std::move(bucket)) : start_scatter_as<R>(std::move(bucket));
    if (scattering_.size() > most_in_flight) finish_scatter();
  }

  template <Floating Wire>
  void start_scatter_as(Bucket bucket) {
    const bool packs = !std::same_as<Wire, R> || !bucket.is_one_tensor();
    const Allocation whole = packs ? ops_.template allocate<Wire>(ranks_.size(), bucket.part()).memory()
                                   : dense_[bucket.members()[0].slot].memory();
    Wire* data = packs ? as<Wire>(whole) : reinterpret_cast<Wire*>(dense_[bucket.members()[0].slot].view().data);
    for (const Bucket::Member& member : bucket.members()) {
      if (packs) bucket.pack(ops_, member, dense_[member.slot].view().data, data, 0, ranks_.size());
      dense_.erase(member.slot);
    }
    const Allocation own = ops_.template allocate<Wire>(1, bucket.part()).memory();
    const Collective collective = bucket.collective(Collective::Kind::scatter_sums, data, as<Wire>(own));
    scattering_.push_back({std::move(bucket), whole, own, exchange_.start("scatters gradients", collective)});
  }

  void finish_scatter() {
    InFlight oldest = std::move(scattering_.front());
    scattering_.pop_front();
    exchange_.finish(std::move(oldest.pending));
    oldest.whole = {};
    const Index part = oldest.bucket.part();
    Tensor<R>& sum = sums_[delivered_++];
    if (narrow_) {
      add_round(Tensor<Narrow>(std::move(oldest.own), 1, part), sum);
    } else if (first_round_) {
      sum = {std::move(oldest.own), 1, part};
    } else {
      add_round(Tensor<R>(std::move(oldest.own), 1, part), sum);
    }
    if (!last_round_) return;
    const Tensor<R> total = std::exchange(sum, {});
    for (const Bucket::Member& member : oldest.bucket.members()) {
      const Index rows = Shard(member.rows, ranks_.rank(), ranks_.size()).rows;
      const Allocation shard(total.memory(), reinterpret_cast<std::byte*>(total.view().data + member.offset));
      consumer_(member.slot, Gradient{.rows = rows, .cols = member.cols, .dense = {shard, rows, member.cols}});
    }
  }

  template <Floating Wire>
  void add_round(const Tensor<Wire>& round, Tensor<R>& sum) {
    if (!first_round_) return ops_.map("sum shards", 1, round.cols(), Read<Wire>{round}, StoreSum<R>(sum.view(), sum));
    sum = ops_.template allocate<R>(1, round.cols());
    ops_.map("sum shards", 1, round.cols(), Read<Wire>{round}, Store(sum.view()));
  }

  void start_gather(Bucket bucket) {
    Master* data = weights_.master(bucket.members()[0].slot).data;
    Allocation whole;
    if (!bucket.is_one_tensor()) {
      whole = ops_.template allocate<Master>(ranks_.size(), bucket.part()).memory();
      data = as<Master>(whole);
      for (const Bucket::Member& member : bucket.members())
        bucket.pack(ops_, member, weights_.master(member.slot).data, data, ranks_.rank(), ranks_.rank() + 1);
    }
    const Collective collective = bucket.collective(Collective::Kind::gather, data);
    gathering_.push_back({std::move(bucket), whole, {}, exchange_.start("gathers weights", collective)});
    if (gathering_.size() > most_in_flight) finish_gather();
  }

  void finish_gather() {
    InFlight& oldest = gathering_.front();
    exchange_.finish(std::move(oldest.pending));
    for (const Bucket::Member& member : oldest.bucket.members()) {
      if (oldest.whole) oldest.bucket.unpack(ops_, member, as<Master>(oldest.whole), weights_.master(member.slot).data);
      weights_.refresh_copy(ops_, member.slot);
    }
    gathering_.pop_front();
  }

  typename D::Operations& ops_;
  Weights<P>& weights_;
  Ranks& ranks_;
  Exchange<D> exchange_;
  bool narrow_;
  Index bucket_size_;
  Consumer consumer_;

  Bucket gradients_{ranks_.size()};  // the open buckets
  Bucket updated_{ranks_.size()};
  std::map<int, Tensor<R>> dense_;  // by slot: the gradients that wait to be sent
  std::deque<InFlight> scattering_;
  std::deque<InFlight> gathering_;

  bool first_round_ = true;
  bool last_round_ = true;
  int delivered_ = 0;              // buckets, in this round
  std::map<int, Tensor<R>> sums_;  // by bucket: this rank's part, summed over the rounds so far
};

}  // namespace laminate::detail
