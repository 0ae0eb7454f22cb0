#pragma once
/// The cache of plans and graphs behind a Trainer or a Predictor.

#include <algorithm>
#include <laminate/memory/arena.hpp>
#include <laminate/runtime/graphs.hpp>
#include <laminate/train/plan.hpp>
#include <list>

namespace laminate {

/// Which batch shapes share a graph. A shared graph is updated whenever the shape changes. That runs the net's
/// host code again, but makes no new graph unless the number of kernels changes.
enum class Lengths : std::uint8_t {
  per_shape,  ///< none: the cheapest steps, for a few shapes
  automatic,  ///< the first shape has its own, and all later ones share a second
  dynamic,    ///< all
};

struct CaptureOptions {
  Lengths lengths = Lengths::per_shape;
  int most_shapes = 32;  ///< beyond this, the plan and graphs of the shape that was used longest ago are dropped
};

namespace detail {

/// A program is the plan for one batch shape, with its graphs. `Details` is what else the owner keeps for each.
template <std::default_initializable Details>
class Programs {
  /// Graphs, and what they were last captured for.
  struct Graphs {
    Recording recording;
    std::int64_t program = 0;
    std::weak_ptr<const Arena> arena{};
  };

public:
  struct Program {
    std::vector<Index> shape;
    std::int64_t id;
    Plan plan{};
    std::size_t first_launch = 0;  ///< launches before this index copy the batch in, outside the graphs
    Details details{};
    std::shared_ptr<Graphs> graphs{};
  };

  explicit Programs(const CaptureOptions& options) : options_(options) {
    require(options.most_shapes > 0, "most_shapes must be positive, but is ", options.most_shapes);
  }

  const CaptureCounts& counts() const { return *counts_; }

  void clear() {
    programs_.clear();
    shared_.reset();
    any_run_ = false;
  }

  /// The program for a shape. If there is none, or the model's `revision` or a host scalar has changed, `plan`
  /// fills in a new one.
  template <Callable<Program&> Make>
  Program& find(std::vector<Index> shape, int revision, const Make& plan) {
    const auto outdated = [](const Program& program) {
      const auto& seen = program.plan.host_scalars;
      return std::any_of(seen.begin(), seen.end(), [](const SeenScalar& scalar) { return scalar.changed(); });
    };
    if (std::exchange(revision_, revision) != revision || std::any_of(programs_.begin(), programs_.end(), outdated))
      clear();
    const auto fits = [&](const Program& program) { return program.shape == shape; };
    if (const auto known = std::find_if(programs_.begin(), programs_.end(), fits); known != programs_.end()) {
      programs_.splice(programs_.begin(), programs_, known);
      return programs_.front();
    }
    Program program{std::move(shape), ++last_id_};
    plan(program);
    if (std::ssize(programs_) == options_.most_shapes) programs_.pop_back();
    return programs_.emplace_front(std::move(program));
  }

  /// The graphs for a program that is about to run in this arena. They are outdated if they were last captured for
  /// another program or another arena.
  Recording& recording(Program& program, const std::shared_ptr<const Arena>& arena) {
    if (!program.graphs) program.graphs = next_graphs();
    Graphs& graphs = *program.graphs;
    if (std::exchange(graphs.program, program.id) != program.id || graphs.arena.lock() != arena)
      graphs.recording.outdate();
    graphs.arena = arena;
    return graphs.recording;
  }

  /// Drops every program but the one that was found last, and outdates its graphs.
  void keep_only_latest() {
    programs_.erase(std::next(programs_.begin()), programs_.end());
    if (programs_.front().graphs) programs_.front().graphs->recording.outdate();
  }

  /// The graphs of the shape that was used last.
  const Recording& latest() const {
    require(!programs_.empty() && programs_.front().graphs, "nothing has run on the last shape");
    return programs_.front().graphs->recording;
  }

private:
  std::shared_ptr<Graphs> next_graphs() {
    const auto fresh = [&] { return std::make_shared<Graphs>(Graphs{{.counts = counts_}}); };
    const bool first = !std::exchange(any_run_, true);
    if (options_.lengths == Lengths::per_shape || (options_.lengths == Lengths::automatic && first)) return fresh();
    if (!shared_) shared_ = fresh();
    return shared_;
  }

  CaptureOptions options_;
  std::shared_ptr<CaptureCounts> counts_ = std::make_shared<CaptureCounts>();
  std::list<Program> programs_;  // most recently used first
  std::shared_ptr<Graphs> shared_;
  std::int64_t last_id_ = 0;
  int revision_ = 0;
  bool any_run_ = false;
};

}  // namespace detail
}  // namespace laminate
