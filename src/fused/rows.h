// Moves a strip's rows between a tensor and a ring.
#pragma once

#include <utility>

#include "strips.h"

namespace mkldnn_bn::fused {
namespace {

template <class T>
MKLDNN_BN_INLINE V read(const char* from, Index count) {
  if (count == kLanes) return widen<T>(load<Stored<T>>(from));
  const V part = widen<T>(load_part<Stored<T>>(from, count * sizeof(T)));
  return first_lanes<V>(count) ? part : V{};
}

template <class T>
MKLDNN_BN_INLINE void write(char* to, V value, Index count) {
  if (count == kLanes) return store(to, narrow<T>(value));
  store_part(to, narrow<T>(value), count * sizeof(T));
}

// Swaps the off-diagonal blocks of every square of side 2 * D, for D = 1, 2, 4 and so on.
template <std::size_t D = 1, std::size_t... I>
MKLDNN_BN_INLINE void transpose(V (&rows)[kLanes], std::index_sequence<I...> lanes) {
  if constexpr (D < kLanes) {
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kLanes; ++i) {
      if (i & D) continue;
      const V a = rows[i];
      const V b = rows[i + D];
      rows[i] = V{(I & D ? b : a)[I & ~D]...};
      rows[i + D] = V{(I & D ? b : a)[I | D]...};
    }
    transpose<2 * D>(rows, lanes);
  }
}

// Goes through a ring's positions in the order that a tensor has them.
struct Cursor {
  Ring ring;
  Index row;
  Index width;
  float* at = row_of(ring, row);
  Index left = width;

  // `positions` must not reach past the end of the row.
  MKLDNN_BN_INLINE void pass(Index positions) {
    at += positions * kLanes;
    left -= positions;
    if (left > 0) return;
    at = row_of(ring, ++row);
    left = width;
  }

  // Calls `visit(i, position)` for the next `count`, which is at most a vector's lanes.
  template <class Visit>
  MKLDNN_BN_INLINE void for_next(Index count, Visit visit) {
    if (count == kLanes && left >= kLanes) {
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) visit(i, at + i * kLanes);
      return pass(kLanes);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) {
      if (i == count) break;
      visit(i, at);
      pass(1);
    }
  }
};

template <class T>
void load_channels_last(const Strip& source, Rows rows, Ring ring) {
  const Strip strip = source;  // a copy, which no store can change
  for (Index row = rows.begin; row < rows.end; ++row) {
    const char* from = strip.data + row * strip.pitch;
    float* to = row_of(ring, row);
    for (Index x = 0; x < rows.width; ++x, from += strip.step, to += kLanes) {
      store(to, read<T>(from, strip.lanes));
    }
  }
}

template <class T>
void store_channels_last(Ring ring, Rows rows, const Strip& target) {
  const Strip strip = target;
  for (Index row = rows.begin; row < rows.end; ++row) {
    char* to = strip.data + row * strip.pitch;
    const float* from = row_of(ring, row);
    for (Index x = 0; x < rows.width; ++x, to += strip.step, from += kLanes) {
      if (strip.stream) {
        store_streaming(to, narrow<T>(load<V>(from)));
      } else {
        write<T>(to, load<V>(from), strip.lanes);
      }
    }
  }
}

// Calls `move(first value, positions, channels)` for each square of an NCHW strip, with constant
// sizes for a whole one.
template <class T, class Move>
MKLDNN_BN_INLINE void for_each_square(const Strip& strip, Rows rows, Move move) {
  // Whole rows follow one another, and a square may span several.
  const bool whole = strip.pitch == rows.width * static_cast<Index>(sizeof(T));
  const Index joined = whole ? rows.end - rows.begin : 1;
  for (Index row = rows.begin; row < rows.end; row += joined) {
    char* data = strip.data + row * strip.pitch;
    for (Index left = joined * rows.width; left > 0; left -= kLanes) {
      if (left >= kLanes && strip.lanes == kLanes) {
        move(data, kLanes, kLanes);
      } else {
        move(data, lesser(left, kLanes), strip.lanes);
      }
      data += kLanes * sizeof(T);
    }
  }
}

// These two fetch the same square of the next strip, which usually comes next. Its runs are too
// short and too many for the hardware's prefetchers.
template <class T>
void load_planar(const Strip& source, Rows rows, Ring ring) {
  const Strip strip = source;
  const Index to_next = strip.is_last ? 0 : kLanes * strip.step;
  Cursor to{ring, rows.begin, rows.width};
  const auto move = [&](const char* from, Index count, Index lanes) __attribute__((always_inline)) {
    V square[kLanes];
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i, from = in_register(from + strip.step)) {
      if (i < lanes) prefetch(from, to_next);
      square[i] = i < lanes ? read<T>(from, count) : V{};
    }
    transpose(square, std::make_index_sequence<kLanes>{});
    to.for_next(count, [&](Index i, float* at) MKLDNN_BN_INLINED { store(at, square[i]); });
  };
  for_each_square<T>(strip, rows, move);
}

template <class T>
void store_planar(Ring ring, Rows rows, const Strip& target) {
  const Strip strip = target;
  const Index to_next = strip.is_last ? 0 : kLanes * strip.step;
  Cursor from{ring, rows.begin, rows.width};
  const auto move = [&](char* to, Index count, Index lanes) __attribute__((always_inline)) {
    V square[kLanes];
#pragma GCC unroll 16
    for (V& each : square) each = V{};
    from.for_next(count, [&](Index i, float* at) MKLDNN_BN_INLINED { square[i] = load<V>(at); });
    transpose(square, std::make_index_sequence<kLanes>{});
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i, to = in_register(to + strip.step)) {
      if (i == lanes) break;
      prefetch<3>(to, to_next);
      write<T>(to, square[i], count);
    }
  };
  for_each_square<T>(strip, rows, move);
}

}  // namespace
}  // namespace mkldnn_bn::fused
