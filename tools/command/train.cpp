/// The training loop, with its log, checkpoints and resuming.

#include "divergence.hpp"
#include "notes.hpp"
#include "placement.hpp"
#include "prompts.hpp"
#include "saver.hpp"
#include "signals.hpp"

namespace laminate::cli {
namespace {

const Dataset& data_of(const Job& job) {
  if (!job.data) throw Error("training needs --data");
  require_labels(*job.data);
  return *job.data;
}

class Run {
public:
  Run(const Options& options, const World& world)
      : options_(options),
        world_(world),
        placement_(options, world),
        folder_(options, world.leads()),
        job_(options, world.ranks() != nullptr ? world.size() : 0),
        data_(data_of(job_)),
        notes_(identity_of(options, job_, data_)),
        divergence_(options.clip > 0),
        prompts_(options, job_.settings.config, "--sample-") {
    const std::filesystem::path checkpoint = detail::first_text(world.ranks(), folder_.resumes_from());
    if (!checkpoint.empty()) adopt(SafetensorsReader(checkpoint));
    notes_.merge(settings_of(options, job_));
    const std::size_t own = std::hash<std::string>{}(detail::Json(notes_).dump());
    require(std::ranges::count(world.gather(own), own) == world.size(),
            "the ranks differ in their options, model or data");

    const Forecast found = plan_step(checkpoint.empty());
    notes_.merge(plan_notes(found.plan));
    if (!std::ranges::includes(notes_, saved_plan_))
      std::cerr << "note: the saved run's plan does not fit any more, and this one rounds differently\n";
    notes_.merge(export_notes(job_.settings.config));
    if (!checkpoint.empty()) static_cast<void>(detail::HubWeights(job_.settings.config));  // can it still be exported?
    std::erase_if(notes_, [](const auto& note) { return note.first.starts_with("--") && note.second.empty(); });
    notes_["--keep"] = std::to_string(folder_.checkpoints().keep());
    session_ = checkpoint.empty() || needs_base_ ? open_loaded_session(job_.settings) : open_session(job_.settings);
    if (!checkpoint.empty()) session_->load_verified_checkpoint(checkpoint);
    prepare_to_save(found.plan);
    catch_signals();
    announce(found);
  }

  int run() {
    Progress progress(job_.steps);
    if (step_ == 0 && job_.held_out) initial_eval_loss_ = score_held_out(progress);
    initial_samples_ = draw_samples(initial_eval_loss_, progress);
    int signal = 0;
    while (unfinished() && trouble_.empty() && (signal = std::ranges::max(world_.gather<int>(caught_signal))) == 0) {
      take_step(progress);
      if (!divergence_.suspected() && std::exchange(save_is_due_, false)) saver_->save(step_, progress);
      saver_->settle(step_, progress, false);
    }
    saver_->save(step_, progress);
    saver_->settle(step_, progress, true);

    if (trouble_.empty() && !unfinished()) return finish(progress);
    const auto out = world_.leads() ? folder_.checkpoints().path() : options_.out;
    const std::string stopped =
        message("stopped after step ", step_, step_ > 0 ? " and saved" : "", "; repeat the command with --resume",
                options_.overwrite ? " in place of --overwrite" : "",
                out != options_.out ? " and --out " + out.string() : "", " to go on");
    require(trouble_.empty() || !world_.leads(), trouble_, '\n', stopped, ", once that is mended");
    progress.say(stopped);
    return trouble_.empty() ? 128 + signal : 1;
  }

private:
  bool unfinished() const { return step_ < job_.steps && row_ < job_.last_row; }

  /// A merged model from before a resume would otherwise fall behind the adapter.
  bool exports_model() { return options_.merge || !options_.has_adapter() || exists(folder_.model()); }

  void adopt(const SafetensorsReader& file) {
    CheckpointInfo saved = detail::checkpoint_info(file);
    for (const auto& [option, value] : notes_) {
      require(saved.notes[option] == value, "--resume: ", option, " differs from the run in ", file.name(),
              "\n  then: ", saved.notes[option].empty() ? given(false) : saved.notes[option],
              "\n  now:  ", value.empty() ? given(false) : value);
    }
    needs_base_ = saved.base.has_value();
    // To the library, a weight without moments was frozen.
    const bool all_have_moments =
        !needs_base_ && options_.freeze.empty() && (options_.optimizer != "sgd" || options_.momentum > 0);
    for (const auto& [name, entry] : file.entries()) {
      if (!name.starts_with(detail::weight_prefix) || !all_have_moments) continue;
      const std::string moment = detail::moment_name(0, name.substr(std::strlen(detail::weight_prefix)));
      require(file.entries().contains(moment), file.name(), " is incomplete: it has lost the tensor ", moment);
    }
    step_ = saved.steps;
    row_ = detail::parse_integer<Index>(saved.notes["row"], file.name() + ": row");
    notes_["updated_row"] = std::to_string(std::max<Index>(row_ - job_.step_rows(), 0));
    for (const char* key : {"first_loss", "updated_row"}) {
      if (saved.notes.contains(key)) notes_[key] = saved.notes[key];
    }
    job_.resume_at(step_, row_, options_);
    require(step_ <= job_.steps, "--steps is ", job_.steps, ", but ", file.name(), " is already at step ", step_);
    for (const auto& [option, value] : settings_of(options_, job_)) {
      if (saved.notes.contains(option) && saved.notes[option] != value)
        std::cerr << "note: " << option << " was " << detail::printable(saved.notes[option]) << ", and is now " << value
                  << '\n';
    }
    // One pass and two round differently, so keep to two even if there is room for one by now.
    if (options_.clip > 0 && saved.notes["backward_passes"] == "2") job_.settings.trainer.backward_passes = 2;
    // So do the gradients' routes, and cuBLASLt beside a lagged update.
    for (const char* key : {"frugal", "lags"}) {
      if (saved.notes.contains(key)) saved_plan_[key] = saved.notes[key];
    }
    if (saved.notes.contains("frugal")) job_.settings.trainer.frugal = saved.notes["frugal"] == "1";
    if (saved.notes.contains("lags")) job_.settings.trainer.lag = saved.notes["lags"] == "1" ? Lag::always : Lag::never;
    std::cerr << "resuming after step " << step_ << '\n';
  }

  /// Finds the plan that all ranks follow, or throws.
  Forecast plan_step(bool may_shorten) {
    const Capacity capacity = placement_.capacity(job_, world_);
    TrainerOptions& trainer = job_.settings.trainer;
    Forecast found = forecast(job_, job_.shape, capacity);
    if (!found.fits() && std::exchange(trainer.frugal, std::nullopt)) found = forecast(job_, job_.shape, capacity);
    if (!found.fits()) throw Error(too_large(job_, found, capacity, may_shorten));
    trainer.frugal = found.plan.frugal;
    trainer.lag = found.plan.lags() ? Lag::always : Lag::never;
    trainer.backward_passes = found.plan.backward_passes;
    trainer.recompute = found.plan.recomputed;
    trainer.offload = found.plan.offload;
    trainer.ranks = world_.ranks();
    job_.settings.nccl = placement_.nccl;
    scored_rows_ = found.scored_rows;
    return found;
  }

  void prepare_to_save(const Plan& plan) {
    const Index left = job_.steps - step_;
    const Index saves = options_.keep_best ? left : options_.save_every > 0 ? ceil_div(left, options_.save_every) : 1;
    saver_ = std::make_unique<Saver>(world_, folder_, *session_, notes_, step_);
    if (left > 0) {
      // Each save is written beside the last.
      const Index kept = std::max<Index>(folder_.checkpoints().keep(), 2) + (options_.keep_best ? 1 : 0);
      saver_->rehearse(
          std::min(kept, saves + (step_ > 0 ? 1 : 0)),
          exports_model() ? static_cast<std::size_t>(session_->parameter_count()) * (job_.settings.bf16 ? 2 : 4) : 0);
    } else {
      folder_.claim();
    }
    folder_.begin(step_, options_);
    const bool saves_midway = options_.keep_best || (options_.save_every > 0 && (job_.steps - 1) / options_.save_every >
                                                                                    step_ / options_.save_every);
    const bool on_gpu = job_.settings.cuda;
    if (saves_midway)
      saver_->stage(on_gpu ? plan.host_bytes : plan.peak_bytes(),
                    on_gpu ? no_limit : job_.settings.memory_limit - plan.peak_bytes());
    if (options_.keep_best && job_.held_out)
      best_loss_ = world_.gather(folder_.best_score(score_note(*job_.held_out))).front();
  }

  void announce(const Forecast& found) const {
    std::cerr << found.parameters << " parameters in " << (job_.settings.bf16 ? "bf16" : "fp32") << " on "
              << (job_.settings.cuda ? gpu_name() : "the CPU") << "; " << job_.steps << " steps of " << job_.step_rows()
              << " x " << job_.shape.length << " tokens from " << data_.rows() << " rows"
              << (data_.files().size() > 1 ? message(" in ", data_.files().size(), " files\n") : "\n");
    if (found.trained < found.parameters) std::cerr << found.trained << " of the parameters train\n";
    if (const HubConfig& config = job_.settings.config; config.new_tokens > 0)
      std::cerr << "the vocabulary gains " << config.new_tokens << " tokens, and has "
                << config.decoder.shape.vocabulary << '\n';
    if (job_.ranks > 0)
      std::cerr << "ranks: " << job_.ranks << ", over " << (job_.settings.nccl ? "NCCL" : "MPI") << '\n';
    if (const Plan& plan = found.plan; plan.recomputed > 0 || plan.host_bytes > 0) {
      std::cerr << "to save memory, " << plan.recomputed << " blocks recompute and " << readable_bytes(plan.host_bytes)
                << " of moments live on the host\n";
    }
    if (found.plan.backward_passes == 2) std::cerr << "to save memory, clipping runs each batch twice\n";
    std::cerr << fp8_summary(found.plan);
    for (const std::string& reason : found.plan.slow_paths) std::cerr << "slow path: " << reason << '\n';
  }

  /// For work on files, whose failure leaves the session sound: the run then saves and stops. All ranks must fail
  /// alike.
  void guarded(detail::FunctionRef<void()> work) {
    try {
      work();
    } catch (const std::exception& error) {
      if (!detail::still_in_step(world_.ranks(), error)) throw;
      if (trouble_.empty()) trouble_ = error.what();
    }
  }

  /// This rank's share of a step's `rows`. A short last batch may leave it fewer than it needs to take part, and rows
  /// whose labels do not count then make up the number.
  TokenBatch own_rows(Index rows) const {
    const Index first = world_.rank() * job_.shape.rows;
    const Index own = std::clamp<Index>(rows - first, 0, job_.shape.rows);
    const Index least = job_.settings.trainer.exchange.shard_sums ? options_.accumulate : 1;
    TokenBatch batch = data_.batch(own > 0 ? row_ + first : row_, std::max(own, least));
    std::fill(batch.labels.values.begin() + own * batch.labels.cols, batch.labels.values.end(), ignored_label);
    return batch;
  }

  void take_step(Progress& progress) {
    const Stopwatch watch;
    const Index rows = std::min(job_.step_rows(), job_.last_row - row_);
    TokenBatch own;
    guarded([&] { detail::on_every_rank(world_.ranks(), [&] { own = own_rows(rows); }); });
    if (!trouble_.empty()) return;
    const bool in_step = job_.settings.trainer.exchange.shard_sums;
    session_->step(own, in_step ? options_.accumulate : ceil_div(own.tokens.rows, job_.batch));
    const StepReport report = session_->report();
    const double seconds = watch.seconds();
    if (const std::string why = divergence_.after(step_ + 1, report.outcome); !why.empty()) {
      saver_->settle(step_, progress, true);
      const Index saved = saver_->saved();
      throw Error(why + (saved > 0 ? message("; the checkpoint of step ", saved, " is kept") : "; nothing was saved"));
    }
    if (report.outcome == Outcome::updated) {
      notes_.try_emplace("first_loss", message(report.loss));
      notes_["updated_row"] = std::to_string(row_);
    }
    row_ += rows;
    step_ += 1;
    notes_["row"] = std::to_string(row_);
    if (options_.save_every > 0 && step_ % options_.save_every == 0) save_is_due_ = true;
    record(report, rows * job_.shape.length, seconds, progress);
  }

  /// Shows the step, scores the held-out data if that is due, and logs both.
  void record(const StepReport& report, Index tokens, double seconds, Progress& progress) {
    nlohmann::ordered_json entry{{"step", step_},
                                 {"loss", report.loss},
                                 {"lr", report.lr},
                                 {"tokens", report.targets},
                                 {"tokens_per_s", static_cast<double>(tokens) / seconds},
                                 {"peak_bytes", session_->memory().peak_bytes()}};
    if (options_.clip > 0) entry["grad_norm"] = report.grad_norm;
    if (report.outcome != Outcome::updated) {
      const char* reason =
          report.outcome == Outcome::no_targets ? "every label is ignored" : "the loss or the gradient is not finite";
      entry["skipped"] = reason;
      progress.say(message("step ", step_, " was skipped: ", reason));
    }
    progress.update(step_, report.loss, tokens, seconds, session_->memory().peak_bytes());
    if (step_ == 1 && initial_eval_loss_) entry["initial_eval_loss"] = *initial_eval_loss_;
    if (step_ == 1 && !initial_samples_.empty()) entry["initial_samples"] = initial_samples_;
    if (job_.held_out) {
      const bool is_due = step_ % options_.eval_every.value_or(100) == 0 || !unfinished();
      const auto loss = is_due ? score_held_out(progress) : std::nullopt;
      if (loss) entry["eval_loss"] = *loss;
      if (const Texts samples = draw_samples(loss, progress); !samples.empty()) entry["samples"] = samples;
      notes_.erase(score_note(*job_.held_out));
      if (options_.keep_best && loss && *loss < best_loss_ && !divergence_.suspected()) {
        best_loss_ = *loss;
        notes_[score_note(*job_.held_out)] = detail::Json(*loss).dump();
        save_is_due_ = true;
      }
    }
    guarded([&] { detail::on_every_rank(world_.ranks(), [&] { folder_.log(entry); }); });
  }

  /// Scoring that takes over a second gives way to a signal, since a kill may soon follow that.
  std::optional<double> score_held_out(Progress& progress) {
    const Stopwatch watch;
    Score score;
    guarded([&] {
      if (!job_.held_out) return;
      score = score_rows(*session_, *job_.held_out, 0, job_.held_out->rows(), scored_rows_, world_.ranks(),
                         [&] { return caught_signal != 0 && watch.seconds() > 1; });
    });
    if (score.targets == 0) return std::nullopt;
    progress.say(message("step ", step_, ": held-out loss ", score.loss));
    return score.loss;
  }

  /// Continues the prompts, if scoring has just given a finite `loss`. A failure costs only these samples.
  Texts draw_samples(std::optional<double> loss, Progress& progress) {
    if (prompts_.tokens.empty() || !loss || !std::isfinite(*loss)) return {};
    try {
      Texts samples = session_->generate(prompts_.tokens, prompts_.settings);
      for (std::size_t i = 0; i < options_.prompts.size(); ++i) {
        const detail::Json quoted = printable_text(samples[i]);
        progress.say(message("step ", step_, ": sample ", i + 1, ": ", quoted));
      }
      return samples;
    } catch (const Error& error) {
      progress.say(message("step ", step_, " has no samples: ", error.what()));
      return {};
    }
  }

  /// Exports the model, unless the run has failed.
  int finish(Progress& progress) {
    const Index row = std::strtoll(notes_["updated_row"].c_str(), nullptr, 10);
    const Index rows = std::min(row_ - row, job_.batch * world_.size());
    const Score last = score_rows(*session_, data_, row, rows, job_.batch, world_.ranks());
    const double uniform = std::log(static_cast<double>(job_.settings.config.decoder.shape.vocabulary));
    const double first = std::strtod(notes_["first_loss"].c_str(), nullptr);
    const std::string failure = divergence_.verdict(session_->report(), last, std::max({first, uniform, 1.0}));
    if (!world_.leads()) return failure.empty() ? 0 : 1;
    require(failure.empty(), failure, "; no model was exported, but step ", step_, " is saved");
    try {
      if (options_.has_adapter()) session_->export_adapter_to(folder_.adapter());
      if (exports_model()) session_->export_to(folder_.model());
    } catch (const std::exception& error) {
      throw Error(message(error.what(), "\nthe run has finished and step ", step_,
                          " is saved, so laminate export can make the model"));
    }
    if (options_.has_adapter()) progress.say("saved " + folder_.adapter().string());
    if (exports_model()) progress.say("saved " + folder_.model().string());
    if (data_.file().raw_bytes()) {
      print_sample();
    } else if (!has_tokenizer(exports_model() ? folder_.model() : folder_.adapter())) {
      progress.say("note: it has no tokenizer; --tokenizer gives it one, in train or in export");
    }
    return 0;
  }

  void print_sample() {
    const Texts sample = session_->generate(
        {{'\n'}}, {.tokens = 400, .temperature = 0.8, .seed = options_.seed, .context_length = job_.shape.length});
    std::cout << printable_text(sample.front()) << '\n';
  }

  const Options& options_;
  const World& world_;
  Placement placement_;
  std::unique_ptr<Session> session_;  // it outlives the folder's staging memory, which is its device's
  RunFolder folder_;
  Job job_;
  const Dataset& data_;
  Notes notes_;
  Notes saved_plan_;  // those notes on a resumed run's plan that bear on its rounding
  Divergence divergence_;
  Prompts prompts_;
  Texts initial_samples_;
  std::unique_ptr<Saver> saver_;
  Index scored_rows_ = 0;
  Index step_ = 0;
  Index row_ = 0;            // the next place in the dataset's series
  bool needs_base_ = false;  // the checkpoint lacks the frozen weights
  bool save_is_due_ = false;
  std::optional<double> initial_eval_loss_;
  double best_loss_ = INFINITY;
  std::string trouble_;  // why the run must stop early
};

}  // namespace

int train(const Options& options, const World& world) {
  world.refuse_other_launchers();
  ignore_output_signals();
  return Run(options, world).run();
}

}  // namespace laminate::cli
