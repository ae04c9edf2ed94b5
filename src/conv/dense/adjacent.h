// Products whose result is one strip of 16 lanes.
//
// Each of their multiplications loads a scalar, so the loads set their pace. These two kernels load
// next to nothing else, because one of their tables of offsets walks along the lanes of vectors.
// They add in the same order as the general kernel.
#pragma once

#include "product.h"

namespace mkldnn_bn::dense {
namespace {

MKLDNN_BN_INLINE void add_scaled(V& sum, const float& scalar, V vector) {
#ifdef __AVX512F__
  asm("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(scalar), "v"(vector));
#else
  add_product(sum, scalar - V{}, vector);
#endif
}

template <Index Rows>
MKLDNN_BN_INLINE void finish_rows(const V (&sums)[Rows], bool add, float* result) {
#pragma GCC unroll 16
  for (Index row = 0; row < Rows; ++row) {
    store(result + row * kLanes, add ? sums[row] + at(result, row) : sums[row]);
  }
}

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
  finish_rows(sums, add, result);
}

// The terms are lanes of one vector, so all their factors stay in registers.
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

// The rows are the lanes of whole vectors, so one pointer finds a vector's worth of them.
void multiply_vectors_of_rows(const Product& p, Lookahead& ahead) {
  const Offset* terms = p.terms.data;
  const float* vectors = p.vectors.data;
  for (Index first = 0; first < p.terms.count; first += p.terms_per_sum) {
    const Index end = lesser(first + p.terms_per_sum, p.terms.count);
    for (Index row = 0; row < p.rows.count; row += kLanes) {
      const float* scalars = p.scalars + p.rows.data[row];
      V sums[kLanes]{};
      for (Index term = first; term < end; ++term) {
        if (term % (kTermsPerFetch * kMaxRows / kLanes) == 0) fetch(ahead);
        const V factor = in_register(at(vectors, term));
        const float* lanes = scalars + terms[term];
#pragma GCC unroll 16
        for (Index lane = 0; lane < kLanes; ++lane) add_scaled(sums[lane], lanes[lane], factor);
      }
      finish_rows(sums, p.add || first > 0, p.result.data + row * kLanes);
    }
  }
}

// Returns false if neither kernel suits the product.
MKLDNN_BN_INLINE bool multiply_one_strip(const Product& p, Lookahead& ahead) {
  if (kLanes != 16 || p.strips != 1 || p.places || p.end_lane - p.first_lane < kLanes) return false;
  if (p.terms.count == p.terms.adjacent) {
    multiply_one_vector_of_terms(p, ahead);
    return true;
  }
  if (p.rows.adjacent < kLanes || p.terms.count == 0) return false;
  multiply_vectors_of_rows(p, ahead);
  return true;
}

}  // namespace
}  // namespace mkldnn_bn::dense
