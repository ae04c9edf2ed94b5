// The matrix product. One micro-kernel keeps a block of the result in registers.
#pragma once

#include <utility>

#include "fused/strips.h"
#include "kernels.h"

namespace mkldnn_bn::dense {
namespace {

using namespace fused;

// The rows of a block, for each number of strips. The sums must fit the vector registers, and a
// pointer to each row the general ones.
#ifdef __AVX512F__
constexpr Index kRows[] = {0, 8, 8, 8, 6};
constexpr Index kUsualStrips = 4;
#else
constexpr Index kRows[] = {0, 8, 6, 4};
constexpr Index kUsualStrips = 2;
#endif
constexpr Index kMaxRows = kRows[1], kMaxStrips = sizeof kRows / sizeof kRows[0] - 1;
constexpr Index kTermsPerFetch = 32;
static_assert(kShortestSum % kTermsPerFetch == 0);

// In the register that holds the sum. Left to itself, GCC moves the sums about and spills some when
// nearly all registers are in use.
MKLDNN_BN_INLINE void add_product(V& sum, V a, V b) {
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// The same with a scalar that has no other use, and that AVX-512 can load as it multiplies.
MKLDNN_BN_INLINE void add_scaled(V& sum, const float& scalar, V vector) {
#ifdef __AVX512F__
  asm("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(scalar), "v"(vector));
#else
  add_product(sum, scalar - V{}, vector);
#endif
}

template <Index Rows, Index Strips>
struct Block {
  V sums[Rows][Strips];
  const float* rows[Rows];

  MKLDNN_BN_INLINE void add_term(Index offset, const float* vectors, Index next_strip) {
    V factors[Strips];
#pragma GCC unroll 4
    for (Index strip = 0; strip < Strips; ++strip) {
      factors[strip] = in_register(load<V>(vectors + strip * next_strip));
    }
#pragma GCC unroll 16
    for (Index row = 0; row < Rows; ++row) {
      if constexpr (Strips == 1) {
        add_scaled(sums[row][0], rows[row][offset], factors[0]);
        continue;
      }
      const V scalar = rows[row][offset] - V{};
#pragma GCC unroll 4
      for (Index strip = 0; strip < Strips; ++strip) {
        add_product(sums[row][strip], scalar, factors[strip]);
      }
    }
  }

  // The terms that are the lanes of one vector. A multiplication whose address has no index takes
  // the processor less to issue.
  MKLDNN_BN_INLINE void add_lanes(Index offset, const float* vectors, Index next_strip) {
    const auto move_rows = [&](Index by) MKLDNN_BN_INLINED {
#pragma GCC unroll 16
      for (const float*& row : rows) {
        row += by;
        asm("" : "+r"(row));
      }
    };
    move_rows(offset);
#pragma GCC unroll 16
    for (Index lane = 0; lane < kLanes; ++lane) add_term(lane, vectors + lane * kLanes, next_strip);
    move_rows(-offset);
  }

  // Calls `visit(sum, its row, its strip)`.
  template <class Visit>
  MKLDNN_BN_INLINE void for_each_sum(Visit visit) {
#pragma GCC unroll 16
    for (Index row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (Index strip = 0; strip < Strips; ++strip) visit(sums[row][strip], row, strip);
    }
  }

  // `place(row, strip)` is a sum's place in the result.
  template <class Place>
  MKLDNN_BN_INLINE void finish(const Product& p, bool add, const float* bias, Place place) {
    if (add) {
      for_each_sum([&](V& sum, Index row, Index strip)
                       MKLDNN_BN_INLINED { sum += load<V>(place(row, strip)); });
    }
    if (bias) {
      for_each_sum([&](V& sum, Index /*row*/, Index strip)
                       MKLDNN_BN_INLINED { sum += at(bias, strip * kOutputConstants); });
    }
    if (Strips == 1 && p.end_lane - p.first_lane < kLanes) {
      const auto wanted = first_lanes<V>(p.end_lane) & ~first_lanes<V>(p.first_lane);
      for_each_sum([&](V& sum, Index row, Index strip)
                       MKLDNN_BN_INLINED { sum = wanted ? sum : load<V>(place(row, strip)); });
    }
    for_each_sum([&](V& sum, Index row, Index strip)
                     MKLDNN_BN_INLINED { store(place(row, strip), sum); });
  }
};

// Some rows of a product that has just this many strips. There must be a multiple of `Rows`.
// With `SeveralSums`, the result has no `places`, and a sum's terms are those of whole fetches.
template <Index Rows, Index Strips, bool SeveralSums>
void micro_kernel(const Product& p, Index first_row, Index end_row, Lookahead& ahead) {
  const Index next_strip = p.vectors.strip;
  for (Index first = first_row; first < end_row; first += Rows) {
    const Matrix result{p.result.data + first * kLanes, p.result.strip};
    Block<Rows, Strips> block;
#pragma GCC unroll 8
    for (Index row = 0; row < Rows; ++row) block.rows[row] = p.scalars + p.rows.data[first + row];
    float* const anywhere = p.result.data;
    const Offset* const places = p.places;
    const auto in_order = [&](Index row, Index strip) MKLDNN_BN_INLINED {
      return result.data + strip * result.strip + row * kLanes;
    };
    const auto as_listed = [&](Index row, Index strip) MKLDNN_BN_INLINED {
      return anywhere + places[first + row] + strip * kLanes;
    };
    block.for_each_sum([&](V& sum, Index row, Index strip) MKLDNN_BN_INLINED {
      sum = V{};
      if (!places && row * kBytes % kLine == 0) __builtin_prefetch(in_order(row, strip), 1);
    });
    // The first blocks each fetch one strip of the vectors that follow these.
    const Index fetched = first / kRows[Strips];
    const Index to_next = fetched < Strips ? 4 * (fetched * next_strip + p.next_vectors) : 0;
    const Index next_row =
        first + Rows < p.rows.count ? p.rows.data[first + Rows] : p.next_scalars + p.rows.data[0];
    const Index to_next_rows = 4 * (next_row - p.rows.data[first]);
    const float* vectors = p.vectors.data;
    const Offset* term = p.terms.data;
    bool add = p.add;
    for (Index left = p.terms.count, room = p.terms_per_sum; left > 0;
         left -= kTermsPerFetch, room -= kTermsPerFetch) {
      if (SeveralSums && room == 0) {
        block.finish(p, add, nullptr, in_order);
        block.for_each_sum([](V& sum, Index /*row*/, Index /*strip*/)
                               MKLDNN_BN_INLINED { sum = V{}; });
        add = true;
        room = p.terms_per_sum;
      }
      fetch(ahead);
      for (Index i = 0; p.next_scalars != 0 && i < lesser(left, kTermsPerFetch); i += kLanes) {
        const Index distance = to_next_rows + term[i] * Index{sizeof(float)};
#pragma GCC unroll 8
        for (const float* row : block.rows) prefetch<3>(row, distance);
      }
      const Offset* end = term + lesser(left, kTermsPerFetch);
      if (Strips == 1 && kLanes == 16 && p.terms.adjacent == kLanes) {
        for (; term + kLanes <= end; term += kLanes, vectors += kLanes * kLanes) {
          // With one strip every multiplication loads, so a needless fetch would delay them.
          for (Index i = 0; to_next != 0 && i < kLanes; ++i)
            prefetch(vectors + i * kLanes, to_next);
          block.add_lanes(*term, vectors, next_strip);
        }
      }
      for (; term + 4 <= end; term += 4, vectors += 4 * kLanes) {
#pragma GCC unroll 4
        for (Index i = 0; i < 4; ++i) {
          if (i * kBytes % kLine == 0) prefetch(vectors + i * kLanes, to_next);
          block.add_term(term[i], vectors + i * kLanes, next_strip);
        }
      }
      for (; term != end; ++term, vectors += kLanes) block.add_term(*term, vectors, next_strip);
    }
    places ? block.finish(p, add, p.bias, as_listed) : block.finish(p, add, nullptr, in_order);
  }
}

using MicroKernel = void (*)(const Product&, Index, Index, Lookahead&);

template <bool SeveralSums, std::size_t... I>
MKLDNN_BN_INLINE MicroKernel micro_kernel_for(Index rows, Index strips,
                                              std::index_sequence<I...> /*sizes*/) {
  static constexpr MicroKernel kKernels[] = {
      micro_kernel<lesser(I % kMaxRows + 1, kRows[I / kMaxRows + 1]), I / kMaxRows + 1,
                   SeveralSums>...};
  return kKernels[(strips - 1) * kMaxRows + rows - 1];
}

// Runs the rows in the fewest blocks. A short one could not hide the latency of its sums, so they
// differ by at most a row.
template <Index Most>
MKLDNN_BN_INLINE void run_rows(const Product& p, Lookahead& ahead) {
  const auto run = [&](Index size, Index first, Index end) {
    constexpr auto sizes = std::make_index_sequence<kMaxRows * kMaxStrips>{};
    if (first >= end) return;
    const MicroKernel kernel = p.terms.count > p.terms_per_sum
                                   ? micro_kernel_for<true>(size, p.strips, sizes)
                                   : micro_kernel_for<false>(size, p.strips, sizes);
    kernel(p, first, end, ahead);
  };
  const Index rows = p.rows.count, blocks = ceil_div(rows, Most);
  Index size = Most;
  while (size > 1 && (size - 1) * blocks >= rows) --size;
  const Index in_longer = (rows - (size - 1) * blocks) * size;
  run(size, 0, in_longer);
  run(size - 1, in_longer, rows);
}

// A product whose strips fit a block, and whose terms fit a piece.
void multiply_piece(const Product& p, Lookahead& ahead) {
  const Index most = kRows[p.strips];
  most == 8 ? run_rows<8>(p, ahead) : most == 6 ? run_rows<6>(p, ahead) : run_rows<4>(p, ahead);
}

// A very short sum would not repay setting up a block of rows, so a piece may hold several.
Index terms_of_piece(const Product& p) {
  return p.terms_per_sum < kTransformedTermsPerSum ? kTransformedTermsPerSum : p.terms_per_sum;
}

Index strips_of_piece(Index left) { return left <= kMaxStrips ? left : kUsualStrips; }

Index work_per_fetch(Index strips, Index terms) {
  return kRows[strips_of_piece(strips)] * strips_of_piece(strips) * lesser(terms, kTermsPerFetch);
}

void multiply_in_pieces(const Product& whole, Lookahead& ahead) {
  Product p = whole;
  Index term = 0;
  do {  // with no terms, the result is zero
    p.terms.data = whole.terms.data + term;
    p.terms.count = lesser(terms_of_piece(whole), whole.terms.count - term);
    const bool is_last = term + p.terms.count == whole.terms.count;
    p.next_vectors = is_last ? whole.next_vectors - term * kLanes : p.terms.count * kLanes;
    Index next_scalars = 0;
    if (const Index end = term + p.terms.count; whole.next_scalars != 0 && end > 0) {
      next_scalars = (end < whole.terms.count ? whole.terms.data[end]
                                              : whole.next_scalars + whole.terms.data[0]) -
                     p.terms.data[0];
    }
    for (Index strip = 0; strip < whole.strips; strip += p.strips) {
      p.strips = strips_of_piece(whole.strips - strip);
      p.next_scalars = strip == 0 ? next_scalars : 0;  // the later strips find them in the cache
      p.vectors.data = whole.vectors.data + strip * p.vectors.strip + term * kLanes;
      p.result.data = whole.result.data + strip * p.result.strip;
      p.bias = whole.bias && is_last ? whole.bias + strip * kOutputConstants * kLanes : nullptr;
      multiply_piece(p, ahead);
    }
    term += p.terms.count;
    p.add = true;
  } while (term < whole.terms.count);
}

}  // namespace
}  // namespace mkldnn_bn::dense
