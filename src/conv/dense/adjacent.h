// Products in which one table of offsets walks along the lanes of 16-lane vectors.
//
// These kernels need fewer pointers and loads than the general one, which counts where a block's
// sum is short or has only one strip. They add in the same order.
#pragma once

#include "product.h"

namespace mkldnn_bn::dense {
namespace {

template <Index Rows>
MKLDNN_BN_INLINE void multiply_rows(const V (&factors)[kLanes], Index terms, const float* scalars,
                                    const Offset* offsets, bool add, float* result) {
  V sums[Rows]{};
  const float* rows[Rows];
#pragma GCC unroll 8
  for (Index row = 0; row < Rows; ++row) rows[row] = scalars + offsets[row];
#pragma GCC unroll 16
  for (Index term = 0; term < kLanes; ++term) {
    if (term == terms) break;
#pragma GCC unroll 8
    for (Index row = 0; row < Rows; ++row) add_scaled(sums[row], rows[row][term], factors[term]);
  }
#pragma GCC unroll 8
  for (Index row = 0; row < Rows; ++row) {
    store(result + row * kLanes, add ? sums[row] + at(result, row) : sums[row]);
  }
}

// There is one strip, and the terms are lanes of one vector, so all their factors stay in
// registers.
void multiply_one_vector_of_terms(const Product& p, Lookahead& ahead) {
  const Index terms = p.terms.count;
  V factors[kLanes];
#pragma GCC unroll 16
  for (Index term = 0; term < kLanes; ++term)
    factors[term] = at(p.vectors.data, lesser(term, terms - 1));
  const float* scalars = p.scalars + p.terms.data[0];
  const Offset* offsets = p.rows.data;
  float* result = p.result.data;
  const bool add = p.add;
  const Index rows = p.rows.count;
  Index row = 0;
  for (; row + kMaxRows <= rows; row += kMaxRows) {
    fetch(ahead);
    multiply_rows<kMaxRows>(factors, terms, scalars, offsets + row, add, result + row * kLanes);
  }
  for (; row < rows; ++row)
    multiply_rows<1>(factors, terms, scalars, offsets + row, add, result + row * kLanes);
}

// Some rows from `first` on, which are lanes of one vector.
template <Index Rows, Index Strips, bool Listed>
MKLDNN_BN_INLINE void multiply_lanes(const Product& p, Index first, Lookahead& ahead) {
  constexpr Index kStep = Rows > kMaxRows ? kTermsPerFetch / 2 : kTermsPerFetch;
  const float* scalars = p.scalars + p.rows.data[first];
  const Offset *terms = p.terms.data, *places = p.vector_places;
  const Matrix vectors = p.vectors, result{p.result.data + first * kLanes, p.result.strip};
  const auto place = [&](Index row, Index strip) MKLDNN_BN_INLINED {
    return result.data + strip * result.strip + row * kLanes;
  };
  // These fetch the next vector of rows, which is too short a run for the hardware to foresee.
  const Index own = first - first % kLanes, next = own + kLanes;
  const Index next_row = next < p.rows.count ? p.rows.data[next] : p.next_scalars + p.rows.data[0];
  const Index to_next = p.next_scalars == 0 ? 0 : 4 * (next_row - p.rows.data[own]);
  for (Index term = 0; term < p.terms.count;) {
    const bool add = p.add || term > 0;
    Block<Rows, Strips> block;
    block.for_each_sum([&](V& sum, Index row, Index strip) MKLDNN_BN_INLINED {
      sum = V{};
      if (term == 0) __builtin_prefetch(place(row, strip), 1);
    });
    for (const Index end = lesser(term + p.terms_per_sum, p.terms.count); term < end;) {
      fetch(ahead);
      const Index stop = lesser(term + kStep, end);
#pragma GCC unroll 2
      for (; term < stop; ++term) {
        const float* lanes = scalars + terms[term];
        if (Strips > 1 || to_next != 0) prefetch(lanes, to_next);  // one strip has no load to spare
#pragma GCC unroll 16
        for (Index row = 0; row < Rows; ++row) block.rows[row] = lanes + row;
        block.add_term(0, vectors.data + (Listed ? places[term] : term * kLanes), vectors.strip);
      }
    }
    block.for_each_sum([&](V& sum, Index row, Index strip) MKLDNN_BN_INLINED {
      store(place(row, strip), add ? sum + load<V>(place(row, strip)) : sum);
    });
  }
}

// The rows are the lanes of whole vectors, as in a weight's gradient, so one pointer finds them.
template <Index Strips, bool Listed>
void multiply_vectors_of_rows(const Product& p, Lookahead& ahead) {
  for (Index row = 0; row < p.rows.count;) {
    if constexpr (Strips == 4) {
      const bool is_first = row % kLanes == 0;  // of 6, 5 and 5
      is_first ? multiply_lanes<6, 4, Listed>(p, row, ahead)
               : multiply_lanes<5, 4, Listed>(p, row, ahead);
      row += is_first ? 6 : 5;
    } else {
      constexpr Index rows = Strips == 1 ? 16 : 8;
      multiply_lanes<rows, Strips, Listed>(p, row, ahead);
      row += rows;
    }
  }
}

template <bool Listed>
constexpr void (*kByStrips[])(const Product&, Lookahead&) = {
    multiply_vectors_of_rows<1, Listed>, multiply_vectors_of_rows<2, Listed>,
    multiply_vectors_of_rows<3, Listed>, multiply_vectors_of_rows<4, Listed>};

// Returns false if neither kernel suits the product.
MKLDNN_BN_INLINE bool multiply_adjacent(const Product& p, Lookahead& ahead) {
  if (kLanes != 16 || p.places || p.end_lane - p.first_lane < kLanes) return false;
  if (p.strips == 1 && p.terms.count == p.terms.adjacent && !p.vector_places) {
    multiply_one_vector_of_terms(p, ahead);
    return true;
  }
  if (p.rows.adjacent < kLanes || p.terms.count == 0 || p.strips > 4) return false;
  (p.vector_places ? kByStrips<true> : kByStrips<false>)[p.strips - 1](p, ahead);
  return true;
}

}  // namespace
}  // namespace mkldnn_bn::dense
