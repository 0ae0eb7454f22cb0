#pragma once
/// Our attention against cuDNN's, by their effect on the steps of one model and batch shape.

#include <laminate/io/json.hpp>
#include <ostream>

#include "case.hpp"

namespace laminate::bench {

class Comparison {
public:
  using Json = detail::Json;

  /// `subject` holds the device, model, batch, seq and dtype. If `file` exists, its results are kept, and it
  /// must be about the same subject. With no file, nothing is written.
  explicit Comparison(const Json& subject, std::filesystem::path file = {}) : file_(std::move(file)) {
    if (!file_.empty() && std::filesystem::exists(file_)) {
      json_ = detail::read_object(file_);
      const detail::Fields fields(json_, file_.string());
      for (const auto& [key, value] : subject.items()) {
        require(fields.at(key) == value, file_.string(), " has results for the ", key, ' ',
                detail::excerpt(fields.at(key)), ", but this run's is ", detail::excerpt(value), "; name another file");
      }
      fields.object("results");
    }
    json_.update(subject);
    json_["note"] = note;
    save();
  }

  /// Adds or replaces a result. The file is written at once, so that an interrupted run loses nothing.
  void record(const DecoderCase& task, const Measurement& measured) {
    if (offloads(task.work) || in_eight_bits(task.work) || in_fp8(task.work) || adapts(task.work)) return;
    Json& results = json_["results"][task.variant == "cuda" ? "default" : task.variant];
    if (task.work == Work::forward) {
      results["no_ckpt"]["fwd_ms"] = results["activation_ckpt"]["fwd_ms"] = measured.ms;
    } else {
      Json& entry = results[key_of(task.work)];
      entry[time_key_of(task.work)] = measured.ms;
      entry["peak_gib"] = static_cast<double>(measured.peak_bytes) / 0x1p30;
    }
    save();
  }

  /// One line for each step that both back ends have run.
  void print(std::ostream& out) const {
    for (const Work work : compared) {
      const Json found = difference(work);
      if (found.is_null()) continue;
      out << message(json_["model"].get<std::string>(), '/', json_["batch"], 'x', json_["seq"], '/', name_of(work),
                     std::fixed, std::setprecision(3), ": cudnn - own = ", found["delta_ms"].get<double>(),
                     " ms, cudnn / own = ", found["ratio"].get<double>(), ", own saves ",
                     found[share_key_of(work)].get<double>(), '%',
                     trains(work) ? "\n" : " (weights frozen: an upper bound on a full step's percentage)\n");
    }
  }

private:
  static constexpr std::array compared{Work::frozen, Work::ckpt, Work::adamw, Work::clip};
  static constexpr const char* note =
      "delta_ms is cudnn - own, ratio is cudnn / own, and percentages are delta_ms over cudnn's time. In no_ckpt and "
      "activation_ckpt all weights are frozen and the gradient flows to the input embeddings, so upper_bound_pct is an "
      "upper bound on a full training step's percentage, which full_step gives. The top level of comparison is for "
      "no_ckpt. fwd_ms is a forward pass that saves nothing, which checkpointing does not change.";

  static const char* key_of(Work work) {
    if (trains(work)) return work == Work::clip ? "clipped_step" : "full_step";
    return work == Work::ckpt ? "activation_ckpt" : "no_ckpt";
  }

  static const char* time_key_of(Work work) { return trains(work) ? "step_ms" : "fwd_bwd_ms"; }
  static const char* share_key_of(Work work) { return trains(work) ? "pct" : "upper_bound_pct"; }

  /// 0 if it has not been measured.
  double time_of(const char* back_end, Work work) const {
    const Json::json_pointer at(message("/results/", back_end, '/', key_of(work), '/', time_key_of(work)));
    if (!json_.contains(at)) return 0;
    return detail::Fields(json_, file_.string()).as<double>(json_.at(at), at.to_string());
  }

  Json difference(Work work) const {
    const double own = time_of("own", work);
    const double cudnn = time_of("cudnn", work);
    if (own <= 0 || cudnn <= 0) return nullptr;
    return {{"delta_ms", cudnn - own}, {"ratio", cudnn / own}, {share_key_of(work), 100 * (cudnn - own) / cudnn}};
  }

  void save() {
    if (file_.empty()) return;
    Json comparison = Json::object();
    for (const Work work : compared) {
      const Json found = difference(work);
      if (!found.is_null()) (work == Work::frozen ? comparison : comparison[key_of(work)]) = found;
    }
    json_["comparison"] = comparison;
    detail::write_text(file_, json_.dump(2) + '\n');
  }

  std::filesystem::path file_;
  Json json_{{"results", Json::object()}};
};

}  // namespace laminate::bench
