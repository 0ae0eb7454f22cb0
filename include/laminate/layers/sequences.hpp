#pragma once

/// What a layer knows about the batch that it runs on.

#include <laminate/memory/tensor.hpp>

namespace laminate {

/// How the rows of a batch form sequences.
struct Sequences {
  Index length = 0;         ///< rows in each; 0 if the batch does not say
  Tensor<Token> positions;  ///< [rows, 1], if the batch gave them; otherwise a row's place in its sequence
  Tensor<Token> starts;     ///< [rows, 1], with positions: where in its sequence a row's document starts
  Index rows = 0;           ///< of this micro-batch, as it enters the net
  double share = 1;         ///< those rows as a share of the step's, over all micro-batches and ranks
  Index depth = 0;          ///< how many passes a Loop makes; 0 if the batch does not say
  Tensor<Token> lengths{};  ///< [sequences, 1], if the batch gave them: how many rows come before the padding
  Index documents = 1;      ///< the most that a sequence has
  bool cached = false;      ///< a key/value cache stands for earlier tokens, and later ones will follow
};

/// Which pass of a Loop is running. Outside a Loop there is just one, and nested loops count all their passes in a row.
struct Pass {
  Index index = 0;
  Index count = 1;

  bool last() const { return index + 1 == count; }
};

/// Carried state, with a row for each sequence. Either tensor may be empty.
template <std::floating_point R>
struct Carried {
  Tensor<R> initial;  ///< if it is empty, the sequences start here
  Tensor<R> final;    ///< for forward to fill
};

namespace detail {

/// For a layer that mixes the rows of each sequence, is given `rows`, and can continue a sequence from a cache.
inline void require_continued_sequences(const Sequences& sequences, Index rows, const char* layer,
                                        bool carries = false) {
  require(sequences.length > 0, layer, " needs to know the sequences: give the batch's length");
  require(rows % sequences.length == 0, layer, " is given ", rows, " rows, which are not whole sequences of ",
          sequences.length);
  require(rows == sequences.rows || (!sequences.positions && !sequences.lengths && !carries), layer, " is given ", rows,
          " rows, but the batch's positions, lengths or states are for ", sequences.rows);
}

/// The same for one that cannot.
inline void require_sequences(const Sequences& sequences, Index rows, const char* layer) {
  require(!sequences.cached, layer, " needs whole sequences, so it cannot run with a key/value cache");
  require_continued_sequences(sequences, rows, layer);
}

}  // namespace detail

}  // namespace laminate
