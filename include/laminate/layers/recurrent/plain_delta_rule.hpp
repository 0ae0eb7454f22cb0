#pragma once
/// The gated delta rule a token at a time, for any type and size. A team takes one value head of one sequence, and its
/// threads divide the state's columns, which never mix. Backward keeps no states. It makes three passes:
///
///   forwards     e
///   backwards    Λ += q doᵀ     dv = β Λᵀ k     d ln β = dv · e     dk = β Λ e     Λ = exp(g) (Λ − k dvᵀ)
///   forwards     dk −= P dv     dq = S do
///
/// A token's dg is then the sum of q · dq − v · dv over itself and the rest of its document.

#include <laminate/core/column_span.hpp>
#include <laminate/core/team.hpp>
#include <laminate/ops/delta_rule.hpp>

namespace laminate::detail {

/// A query or a key, with what normalises it.
template <Floating T>
struct UnitVector {
  using R = RealOf<T>;
  const T* raw;
  R inverse_length;
  R gain;

  LAMINATE_HD UnitVector(const T* values, int size, bool is_query)
      : raw(values), inverse_length(DeltaHeads::eps), gain(is_query ? 1 / std::sqrt(static_cast<R>(size)) : 1) {
    for (int i = 0; i < size; ++i) inverse_length += convert<R>(raw[i]) * convert<R>(raw[i]);
    inverse_length = 1 / std::sqrt(inverse_length);
  }

  LAMINATE_HD R operator[](int i) const { return convert<R>(raw[i]) * (inverse_length * gain); }
};

/// One team's work.
template <Floating T, Threads Group>
class DeltaWalk {
public:
  using R = RealOf<T>;
  using At = Cell<Group::width>;
  using Values = Pack<R, Group::width>;

  struct Inputs {
    UnitVector<T> q, k;
    R beta, decay;
    ColumnSpan value, out;
  };

  const int head;
  const Index sequence, first, end;

  /// `states` has `key_dim` rows for each team.
  LAMINATE_HD DeltaWalk(const Team<Group, R>& team, const DeltaProblem<T>& problem, View<R> states)
      : head(static_cast<int>(team.row() % problem.heads.value_heads)),
        sequence(team.row() / problem.heads.value_heads),
        first(sequence * problem.length),
        end(first + problem.length),
        team_(team),
        problem_(problem),
        heads_(problem.heads),
        state_(states.slice_rows(team.row() * heads_.key_dim, heads_.key_dim)) {}

  LAMINATE_HD Inputs inputs(Index row) const {
    const DeltaGate<R> gate = problem_.gate(row, head);
    return {{&problem_.qkv(row, heads_.query_col(head)), heads_.key_dim, true},
            {&problem_.qkv(row, heads_.key_col(head)), heads_.key_dim, false},
            gate.beta,
            math::exp(gate.log_decay),
            {row, heads_.value_col(head), heads_.value_dim},
            {row, Index{head} * heads_.value_dim, heads_.value_dim}};
  }

  /// Sets the state to a carried one, or if that is empty to zero.
  LAMINATE_HD void start(View<const R> from) const {
    team_.each([&](At at) {
      for (int i = 0; i < heads_.key_dim; ++i)
        store(state_, At{i, at.col}, from ? carried(i).read(from, at) : Values{});
    });
  }

  LAMINATE_HD void finish(View<R> to) const {
    team_.each([&](At at) {
      for (int i = 0; i < heads_.key_dim; ++i) carried(i).write(to, at, load(state_, At{i, at.col}));
    });
  }

  /// State = keep × state + left × rightᵀ, for some columns. Returns stateᵀ × probe.
  LAMINATE_HD Values update(At at, R keep, const UnitVector<T>& left, const Values& right,
                            const UnitVector<T>& probe) const {
    Values sums{};
    for (int i = 0; i < heads_.key_dim; ++i) {
      const Values old = keep == 0 ? Values{} : load(state_, At{i, at.col});
      const Values next = lanes<Group::width>([&](int j) { return keep * old[j] + left[i] * right[j]; });
      store(state_, At{i, at.col}, next);
      sums = plus(sums, scaled(next, probe[i]));
    }
    return sums;
  }

  /// Takes in a token, and calls `visit(at, e, o)`.
  template <Callable<At, Values, Values> Visit>
  LAMINATE_HD void advance(const Inputs& own, const Visit& visit) const {
    team_.each([&](At at) {
      Values e = own.value.read(problem_.qkv, at);
      for (int i = 0; i < heads_.key_dim && own.decay != 0; ++i)
        e = plus(e, scaled(load(state_, At{i, at.col}), -own.decay * own.k[i]));
      visit(at, e, update(at, own.decay, own.k, scaled(e, own.beta), own.q));
    });
  }

  /// Row i of the state, times a span of `values`.
  template <Floating V>
  LAMINATE_HD R row_dot(int i, const ColumnSpan& span, const View<V>& values) const {
    return team_.sum([&](At at) { return times(load(state_, At{i, at.col}), span.read(values, at)); });
  }

private:
  LAMINATE_HD ColumnSpan carried(int row) const { return {sequence, heads_.state_col(head, row), heads_.value_dim}; }

  const Team<Group, R>& team_;
  const DeltaProblem<T>& problem_;
  const DeltaHeads& heads_;
  View<R> state_;
};

template <Floating T>
struct PlainDeltaRule {
  using R = RealOf<T>;
  using Element = R;
  DeltaProblem<T> problem;
  View<R> states;
  View<T> out;
  View<R> final;  ///< may be empty

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    using Walk = DeltaWalk<T, Group>;
    const Walk walk(team, problem, states);
    walk.start(problem.initial);
    for (Index row = walk.first; row < walk.end; ++row) {
      const auto own = walk.inputs(row);
      walk.advance(own, [&](typename Walk::At at, typename Walk::Values /*e*/, typename Walk::Values o) {
        own.out.write(out, at, o);
      });
    }
    if (final) walk.finish(final);
  }
};

template <Floating T>
struct PlainDeltaGradient {
  using R = RealOf<T>;
  using Element = R;
  DeltaProblem<T> problem;
  DeltaGradient<T> gradient;
  View<R> states;
  View<R> errors, d_values;  ///< e and dv, shaped like the output
  View<R> d_units;           ///< for each value head, the gradient of the normalised q and then of k

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    using Walk = DeltaWalk<T, Group>;
    const Walk walk(team, problem, states);
    walk.start(problem.initial);
    for (Index row = walk.first; row < walk.end; ++row) {
      const auto own = walk.inputs(row);
      walk.advance(own, [&](typename Walk::At at, typename Walk::Values e, typename Walk::Values /*o*/) {
        own.out.write(errors, at, e);
      });
    }
    walk_backwards(team, walk);
    walk_forwards(team, walk);
    // Where a decay is below the precision, so is dg, and the sum would hold only rounding errors.
    constexpr R negligible = std::same_as<R, float> ? -16 : -36;
    R sum = 0;
    for (Index row = walk.end; team.leads() && row-- > walk.first;) {
      const DeltaGate<R> gate = problem.gate(row, walk.head);
      sum = gate.log_decay < negligible ? 0 : sum + gradient.d_biases(row, walk.head);
      gradient.through_decay(row, walk.head, gate.log_decay, gate.slope, sum);
    }
  }

private:
  LAMINATE_HD R* d_unit(Index row, int head, bool is_query) const {
    return &d_units(row, (2 * head + (is_query ? 0 : 1)) * problem.heads.key_dim);
  }

  template <Threads Group>
  LAMINATE_HD void walk_backwards(const Team<Group, R>& team, const DeltaWalk<T, Group>& walk) const {
    using At = Cell<Group::width>;
    R decay = 0;  // of the next token, which Λ has yet to get
    for (Index row = walk.end; row-- > walk.first;) {
      const auto own = walk.inputs(row);
      const R d_log_beta = team.sum([&](At at) {
        const auto dv = scaled(walk.update(at, decay, own.q, own.out.read(gradient.d_out, at), own.k), own.beta);
        own.out.write(d_values, at, dv);
        return times(dv, own.out.read(errors, at));
      });
      if (team.leads()) gradient.through_beta(row, walk.head, own.beta, d_log_beta);
      for (int i = 0; i < problem.heads.key_dim; ++i) {
        const R dk = own.beta * walk.row_dot(i, own.out, errors);
        if (team.leads()) d_unit(row, walk.head, false)[i] = dk;
      }
      team.each([&](At at) {
        const auto dv = own.out.read(d_values, at);
        walk.update(at, 1, own.k, scaled(dv, R{-1}), own.k);
        own.value.write(gradient.d_qkv, at, dv);
      });
      decay = own.decay;
    }
  }

  template <Threads Group>
  LAMINATE_HD void walk_forwards(const Team<Group, R>& team, const DeltaWalk<T, Group>& walk) const {
    using Walk = DeltaWalk<T, Group>;
    walk.start(problem.initial);
    for (Index row = walk.first; row < walk.end; ++row) {
      const auto own = walk.inputs(row);
      for (int i = 0; i < problem.heads.key_dim && own.decay != 0; ++i) {
        const R dk = own.decay * walk.row_dot(i, own.out, d_values);
        if (team.leads()) d_unit(row, walk.head, false)[i] -= dk;
      }
      walk.advance(own, [](typename Walk::At /*at*/, typename Walk::Values /*e*/, typename Walk::Values /*o*/) {});
      R term = -team.sum(
          [&](typename Walk::At at) { return times(own.value.read(problem.qkv, at), own.out.read(d_values, at)); });
      for (int i = 0; i < problem.heads.key_dim; ++i) {
        const R dq = walk.row_dot(i, own.out, gradient.d_out);
        term += own.q[i] * dq;
        if (team.leads()) d_unit(row, walk.head, true)[i] = dq;
      }
      if (team.leads()) gradient.d_biases(row, walk.head) = term;  // until the sums are known
    }
  }
};

/// For `each` over the rows, and the query heads and then the key heads: adds up the gradients from a group's value
/// heads, and takes them back through the normalisation.
template <Floating T>
struct ThroughUnitVectors {
  using R = RealOf<T>;
  DeltaProblem<T> problem;
  View<const R> d_units;
  View<T> d_qkv;

  LAMINATE_HD void operator()(Index row, Index index) const {
    const DeltaHeads& heads = problem.heads;
    const bool is_query = index < heads.key_heads;
    const UnitVector<T> unit(&problem.qkv(row, index * heads.key_dim), heads.key_dim, is_query);
    const auto gradient = [&](int i) {
      const R* first =
          &d_units(row, (index % heads.key_heads * 2 * heads.group() + (is_query ? 0 : 1)) * heads.key_dim);
      R sum = 0;
      for (int head = 0; head < heads.group(); ++head) sum += first[2 * head * heads.key_dim + i];
      return sum;
    };
    R along = 0;
    for (int i = 0; i < heads.key_dim; ++i) along += unit[i] * gradient(i);
    for (int i = 0; i < heads.key_dim; ++i)
      d_qkv(row, index * heads.key_dim + i) =
          convert<T>(unit.inverse_length * (unit.gain * gradient(i) - unit[i] * along / unit.gain));
  }
};

}  // namespace laminate::detail
