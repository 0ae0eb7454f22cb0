#pragma once

#include <laminate/io/checkpoint_folder.hpp>

#include "log_reader.hpp"
#include "options.hpp"
#include "run_log.hpp"

namespace laminate::cli {

/// The --out folder of a training run, locked against other runs for as long as this lives. Only the rank that leads
/// looks at it: on the others, these calls do nothing.
class RunFolder {
public:
  /// Refuses a folder that holds another run's work, unless told what to do with it. It changes nothing there.
  RunFolder(const Options& options, bool leads)
      : path_(options.out), leads_(leads), overwrite_(options.overwrite), checkpoints_(path_) {
    require(!path_.empty(), "--out is empty");
    if (leads && exists(path_)) inspect(options);
    checkpoints_.set_keep(options.keep.value_or(checkpoints_.keep()));
    if (leads && options.resume && !found_.whole)
      std::cerr << "note: --out " << path_.string() << " has no checkpoint, so the run starts from its first step\n";
  }

  /// The checkpoint to resume from, which has been verified, or an empty path.
  std::filesystem::path resumes_from() const { return found_.whole ? found_.whole->path : ""; }

  CheckpointFolder& checkpoints() { return checkpoints_; }
  std::filesystem::path model() { return checkpoints_.path() / "model"; }
  std::filesystem::path adapter() { return checkpoints_.path() / "adapter"; }

  /// The lowest score under `note` among the checkpoints that are whole, or infinity.
  double best_score(const std::string& note) {
    if (!leads_) return INFINITY;
    const auto best = checkpoints_.search(note);
    for (const auto& damaged : best.damaged) std::cerr << damaged.why << "; it is now named *.damaged\n";
    checkpoints_.set_aside(best);
    return best.whole ? best.whole->score(note) : INFINITY;
  }

  /// Makes and locks the folder, if that is still to do. Returns the bytes of checkpoints that `begin` will remove.
  std::size_t claim() {
    if (!leads_) return 0;
    if (!log_) {
      const bool was_unused = is_unused();
      detail::make_folder(path_);
      log_ = std::make_unique<RunLog>(path_);
      require(!was_unused || is_unused(), "--out ", path_.string(), " has just been taken by another run");
    }
    std::size_t bytes = 0;
    for (const auto& file : checkpoints_.files()) bytes += overwrite_ ? file_size(file) : 0;
    return bytes;
  }

  /// Starts writing, after step `steps`.
  void begin(Index steps, const Options& options) {
    if (!leads_) return;
    if (overwrite_) {
      checkpoints_.clear();
      for (const auto& exported : {model(), adapter()}) std::filesystem::remove_all(exported);
      std::filesystem::resize_file(log_->file().path(), 0);
    }
    checkpoints_.fall_back(found_);
    log_->cut_to(steps);
    detail::write_atomically(path_ / record_name, [&](const detail::File& file) { file.write(options.record); });
    if (!options.pipe_log.empty()) reader_.emplace(options.pipe_log);
  }

  void log(const nlohmann::ordered_json& entry) {
    if (!leads_) return;
    const std::string line = entry.dump() + '\n';
    current_log().file().write(line);
    if (reader_) reader_->write(line);
  }

  /// Call before a checkpoint, so that the log is never behind it.
  void sync_log() {
    if (leads_) current_log().file().sync();
  }

private:
  static constexpr const char* record_name = "options.json";

  void inspect(const Options& options) {
    namespace fs = std::filesystem;
    require(fs::is_directory(path_), "--out ", path_.string(), " is not a folder");
    require(::access(path_.c_str(), W_OK) == 0, "--out ", path_.string(), " cannot be written to");
    if (fs::exists(path_ / RunLog::name)) log_ = std::make_unique<RunLog>(path_);
    if (options.overwrite) {
      require(!detail::lies_within(options.model, model()), "--overwrite would delete --model ", options.model,
              "; choose another --out");
      require(options.adapter.empty() || !detail::lies_within(options.adapter, adapter()),
              "--overwrite would delete --adapter ", options.adapter.string(), "; choose another --out");
    } else if (options.resume) {
      find_checkpoint();
      if (found_.whole && found_.whole->info.notes.contains("--keep"))
        checkpoints_.set_keep(
            detail::parse_integer<Index>(found_.whole->info.notes["--keep"], "the checkpoint's --keep"));
    } else {
      require(is_unused(), "--out ", path_.string(),
              " is not empty; choose another folder, or give --resume or --overwrite");
    }
  }

  /// An empty log, perhaps with the record of its options, is what a run leaves that took no step.
  bool is_unused() const {
    const auto is_left_over = [&](const std::filesystem::directory_entry& entry) {
      if (entry.path().filename() == record_name) return exists(path_ / RunLog::name);
      return entry.path().filename() == RunLog::name && entry.file_size() == 0;
    };
    return !exists(path_) || std::ranges::all_of(std::filesystem::directory_iterator(path_), is_left_over);
  }

  void find_checkpoint() {
    found_ = checkpoints_.search();
    std::string damage;
    for (const auto& damaged : found_.damaged) damage += damaged.why + '\n';
    require(found_.whole || damage.empty(), damage, "--out ", path_.string(),
            " has no whole checkpoint to resume from; to start again, give --overwrite in place of --resume");
    require(found_.whole || !(exists(model()) || exists(adapter())), "--out ", path_.string(),
            " has a finished model but no checkpoint to resume from; choose another folder, or give --overwrite in ",
            "place of --resume");
    if (!found_.whole || found_.whole->path == checkpoints_.newest()) return;
    std::cerr << (damage.empty() ? checkpoints_.newest().string() + " is missing\n" : damage) << "falling back to "
              << found_.whole->path.string() << (damage.empty() ? "\n" : "; what is damaged will be named *.damaged\n");
  }

  /// Follows the folder if it has been moved, and writes the log anew if that has been deleted or replaced.
  RunLog& current_log() {
    if (const auto now = checkpoints_.path(); now != path_) {
      std::cerr << "note: --out " << path_.string() << " is gone, and the run goes on in " << now.string() << '\n';
      path_ = now;
    }
    if (const detail::File& old = log_->file(); !old.is_at(path_ / RunLog::name)) {
      std::cerr << "note: " << (path_ / RunLog::name).string() << " was removed or replaced, and is written again\n";
      auto fresh = std::make_unique<RunLog>(path_);
      std::filesystem::resize_file(path_ / RunLog::name, 0);
      fresh->file().write(old.read(0, old.size()));
      log_ = std::move(fresh);
    }
    return *log_;
  }

  std::filesystem::path path_;
  bool leads_;
  bool overwrite_;
  std::unique_ptr<RunLog> log_;
  std::optional<LogReader> reader_;
  CheckpointFolder checkpoints_;
  CheckpointFolder::Search found_;
};

}  // namespace laminate::cli
