// The loops around a kernel: order, tails, prefetching, dtype conversion and summation.
//
// A kernel is a struct built for one vector of columns, whose constants then stay in registers,
// and called at each `Site` down that column.
#pragma once

#include <utility>

#include "fused/vectors.h"
#include "kernels.h"

namespace mkldnn_bn::simd {
namespace {

// How far ahead a run is prefetched. Short runs lie far apart, and each has its own lines in
// flight.
constexpr Index kPrefetchBytes = 2048;
constexpr Index kShortRunPrefetchBytes = 512;
constexpr Index kBlockBytes = 16384;  // of rows summed together when a row is several vectors
constexpr Index kMinBlockRows = 4;

// One vector's place in the tensors. Unless `Whole`, only its first `count` lanes exist.
template <class T, bool Whole>
struct Site {
  using MaskWord = std::conditional_t<(kWidth<T> > 8), std::uint16_t, std::uint8_t>;
  static constexpr bool kIsMasked = false;

  Index offset;
  Index word;
  unsigned count;
  Index ahead;  // bytes

  MKLDNN_BN_INLINE Vec<T> read(const void* tensor) const {
    const char* from = static_cast<const char*>(tensor) + offset * sizeof(T);
    prefetch(from, ahead);
    if constexpr (Whole) return widen<T>(load<Stored<T>>(from));
    return widen<T>(load_part<Stored<T>>(from, count * sizeof(T)));
  }

  MKLDNN_BN_INLINE void write(void* tensor, Vec<T> value, bool stream) const {
    char* to = static_cast<char*>(tensor) + offset * sizeof(T);
    const Stored<T> stored = narrow<T>(value);
    if constexpr (!Whole) return store_part(to, stored, count * sizeof(T));
    if (stream) return store_streaming(to, stored);
    prefetch(to, ahead);
    store(to, stored);
  }

  MKLDNN_BN_INLINE Condition<Vec<T>> read_mask(const void* mask) const {
    return from_bits<Vec<T>>(static_cast<const MaskWord*>(mask)[word]);
  }

  MKLDNN_BN_INLINE void write_mask(void* mask, Condition<Vec<T>> condition) const {
    static_cast<MaskWord*>(mask)[word] = static_cast<MaskWord>(to_bits(condition));
  }

  // `value` in the lanes that exist and `other` in the rest.
  MKLDNN_BN_INLINE Vec<T> keep(Vec<T> value, Vec<T> other = Vec<T>{}) const {
    if constexpr (Whole) return value;
    return first_lanes<Vec<T>>(count) ? value : other;
  }
};

// The constants of one vector of columns.
template <class T>
struct Column {
  const KernelArgs& args;
  const Tile& tile;
  Index index;
  Index border;  // the lane at which a one-lane tile's next channel starts, or 0

  MKLDNN_BN_INLINE Vec<T> operator[](Table table) const {
    const Real<T>* from =
        static_cast<const Real<T>*>(args.tables) + table * args.table_stride + tile.constants;
    if (border) return first_lanes<Vec<T>>(border) ? splat<Vec<T>>(*from) : splat<Vec<T>>(from[1]);
    return tile.lanes == 1 ? splat<Vec<T>>(*from) : load<Vec<T>>(from + index);
  }
};

// How many elements there are from `offset` to the next aligned vector of `tensor`.
template <class T>
MKLDNN_BN_INLINE Index until_aligned(const void* tensor, Index offset) {
  const std::uintptr_t element = reinterpret_cast<std::uintptr_t>(tensor) / sizeof(T) + offset;
  return static_cast<Index>(-element % kWidth<T>);
}

// Maps the runs of adjacent channels as one run, whose vectors are aligned in `output`. A vector
// that holds two channels gets the constants of both, so no run ends in a partial store.
template <class T, class Open>
MKLDNN_BN_INLINE void walk_across_channels(Tile& tile, const void* output, Open open) {
  constexpr Index width = kWidth<T>;
  const Index end = tile.offset + tile.runs * tile.length;
  Index offset = tile.offset;
  Index part = until_aligned<T>(output, offset);
  for (Index next = offset + tile.length; offset < end; next += tile.length, ++tile.constants) {
    auto kernel = open(0);
    const auto partial = [&](Index count) __attribute__((always_inline)) {
      kernel(Site<T, false>{offset, 0, static_cast<unsigned>(count), kPrefetchBytes});
      offset += count;
    };
    if (part > 0) partial(part);
    part = 0;
    for (; offset + width <= next; offset += width) {
      kernel(Site<T, true>{offset, 0, width, kPrefetchBytes});
    }
    if (offset == next) continue;
    if (next == end) return partial(end - offset);
    open(0, next - offset)(Site<T, true>{offset, 0, width, kPrefetchBytes});
    offset += width;
  }
}

// Calls `open(column)` for a kernel, runs it down the column, and hands it to `flush(kernel,
// column)` at least every 2 * kMaxFloatTerms vectors. With `aligned_to`, runs are cut so that
// whole vectors are aligned in that tensor; only one-lane tiles may ask for that.
template <class T, class Open, class Flush>
MKLDNN_BN_INLINE void walk_single_column(const Tile& tile, const void* aligned_to, Open open,
                                         Flush flush) {
  constexpr Index width = kWidth<T>;
  const bool long_runs =
      tile.channel_per_run || tile.length * static_cast<Index>(sizeof(T)) >= kPrefetchBytes;
  const Index ahead = long_runs ? kPrefetchBytes : kShortRunPrefetchBytes;
  auto kernel = open(0);
  Index terms = 0;
  for (Index run = 0; run < tile.runs; ++run) {
    Index offset = tile.offset + run * tile.run_stride;
    Index word = tile.mask_offset + run * tile.mask_stride;
    const Index end = offset + tile.length;
    Index part = aligned_to ? lesser(until_aligned<T>(aligned_to, offset), tile.length) : 0;
    while (offset < end) {
      if (part == 0 && end - offset >= width) {
        const Index vectors = lesser((end - offset) / width, kMaxFloatTerms);
        for (Index i = 0; i < vectors; ++i, offset += width, ++word) {
          kernel(Site<T, true>{offset, word, width, ahead});
        }
        terms += vectors;
      } else {
        const Index count = part ? part : end - offset;
        kernel(Site<T, false>{offset, word, static_cast<unsigned>(count), ahead});
        offset += count;
        part = 0;
        ++terms;
      }
      if (terms >= kMaxFloatTerms) {
        flush(kernel, 0);
        terms = 0;
      }
    }
  }
  flush(kernel, 0);
}

// Maps rows of several vectors in the order that they lie in memory, which is what prefetchers
// and streaming stores need. Each vector fetches its constants anew, from the first-level cache.
template <class T, class Open>
MKLDNN_BN_INLINE void walk_rows(const Tile& tile, Open open) {
  constexpr Index width = kWidth<T>;
  const Index row_bytes = tile.period * static_cast<Index>(sizeof(T));
  const bool whole_rows = tile.end_column - tile.first_column == tile.period;
  const Index ahead = whole_rows ? kPrefetchBytes : row_bytes;
  for (Index run = 0; run < tile.runs; ++run) {
    const Index offset = tile.offset + run * tile.run_stride;
    Index first_word = tile.mask_offset + run * tile.mask_stride + tile.first_column / width;
    for (Index row = 0; row < tile.length; row += tile.period) {
      const Index end = lesser(tile.end_column, tile.length - row);
      Index column = tile.first_column;
      Index word = first_word;
      for (; column + width <= end; column += width, ++word) {
        open(column)(Site<T, true>{offset + row + column, word, width, ahead});
      }
      if (column < end) {
        const auto count = static_cast<unsigned>(end - column);
        open(column)(Site<T, false>{offset + row + column, word, count, ahead});
      }
      first_word += ceil_div(tile.period, width);
    }
  }
}

// Sums rows of several vectors: a few rows at a time, one column after another, so that the sums
// stay in registers. Meanwhile the next rows are prefetched in the order that they lie in memory.
template <class T, class Open, class Flush>
MKLDNN_BN_INLINE void walk_columns(const Tile& tile, Open open, Flush flush) {
  constexpr Index width = kWidth<T>;
  constexpr Index size = sizeof(T);
  const Index row_bytes = tile.period * size;
  const Index min_rows = kMinBlockRows * (size == 2 ? 2 : 1);
  const Index block = lesser(greater(kBlockBytes / row_bytes, min_rows), kMaxFloatTerms);
  const bool in_order = tile.end_column - tile.first_column == tile.period;
  const Index lag = in_order ? row_bytes - width * size : 0;
  const Index row_words = ceil_div(tile.period, width);
  const Index whole_rows = tile.length / tile.period;
  const Index leftover = tile.length % tile.period;
  for (Index run = 0; run < tile.runs; ++run) {
    for (Index row = 0; row < whole_rows + (leftover > 0);) {
      const Index rows = row < whole_rows ? lesser(block, whole_rows - row) : 1;
      const Index end = row < whole_rows ? tile.end_column : leftover;
      for (Index column = tile.first_column; column < end; column += width) {
        Index offset = tile.offset + run * tile.run_stride + row * tile.period + column;
        Index word = tile.mask_offset + run * tile.mask_stride + row * row_words + column / width;
        Index ahead = block * row_bytes + (in_order ? column * size * (rows - 1) : 0);
        auto kernel = open(column);
        if (column + width <= end) {
          for (Index i = 0; i < rows; ++i, offset += tile.period, word += row_words, ahead -= lag) {
            kernel(Site<T, true>{offset, word, width, ahead});
          }
        } else {
          for (Index i = 0; i < rows; ++i, offset += tile.period, word += row_words, ahead -= lag) {
            kernel(Site<T, false>{offset, word, static_cast<unsigned>(end - column), ahead});
          }
        }
        flush(kernel, column);
      }
      row += rows;
    }
  }
}

// Calls `done(index)` after each channel of a one-lane tile.
template <class T, class Kernel, bool Writes, class Flush, class Done>
MKLDNN_BN_INLINE void walk(const KernelArgs& shared_args, const Tile& shared_tile, Flush flush,
                           Done done) {
  // Copies, or every store would make the compiler read the originals again.
  const KernelArgs args = shared_args;
  Tile tile = shared_tile;
  const auto open = [&](Index column, Index border = 0) __attribute__((always_inline)) {
    return Kernel(args, Column<T>{args, tile, column, border});
  };
  if constexpr (Writes) {
    if (tile.channel_per_run && !args.relu_bits && tile.length >= kWidth<T>) {
      return walk_across_channels<T>(tile, args.output, open);
    }
  }
  if (tile.period == kWidth<T>) {
    const bool align = Writes && args.stream && tile.lanes == 1;
    const Index channels = tile.channel_per_run ? tile.runs : 1;
    tile.runs /= channels;
    for (Index channel = 0; channel < channels; ++channel) {
      walk_single_column<T>(tile, align ? args.output : nullptr, open, flush);
      if (tile.lanes == 1) done(channel);
      tile.offset += tile.run_stride;
      tile.mask_offset += tile.mask_stride;
      ++tile.constants;
    }
  } else {
    if (tile.lanes == 1) __builtin_unreachable();
    if constexpr (Writes) walk_rows<T>(tile, open);
    if constexpr (!Writes) walk_columns<T>(tile, open, flush);
  }
}

template <class T, class Kernel>
__attribute__((flatten)) void map_tile(const KernelArgs& args, const Tile& tile) {
  walk<T, Kernel, true>(args, tile, [](Kernel&, Index) {}, [](Index) {});
}

// Every lane gets the sum of all. Adding halves leaves few terms to wait for one another.
template <std::size_t Distance, std::size_t... I>
MKLDNN_BN_INLINE Doubles lane_sum(Doubles value, std::index_sequence<I...> lanes) {
  if constexpr (Distance == 0) {
    return value;
  } else {
    return lane_sum<Distance / 2>(value + Doubles{value[I ^ Distance]...}, lanes);
  }
}

// The sum of one vector's totals, which start again from 0.
template <class T>
MKLDNN_BN_INLINE double take_total(double* totals) {
  constexpr std::size_t count = kBytes / 8;
  auto sums = load<Doubles>(totals);
  store(totals, Doubles{});
  if constexpr (kWidth<T> > count) {
    sums += load<Doubles>(totals + count);
    store(totals + count, Doubles{});
  }
  return lane_sum<count / 2>(sums, std::make_index_sequence<count>{})[0];
}

template <class T, class Kernel>
__attribute__((flatten)) void reduce_tile(const KernelArgs& args, const Tile& tile, double* first,
                                          double* second) {
  alignas(64) double totals[2][kMaxColumns];
  const Index start = tile.first_column;
  const Index columns = tile.end_column - start;
  Index cleared = 0;
  do {  // no tile is empty
    store(totals[0] + cleared, Doubles{});
    store(totals[1] + cleared, Doubles{});
    cleared += kBytes / 8;
  } while (cleared < round_up(columns, kWidth<T>));
  const auto flush = [&](Kernel& kernel, Index column) {
    kernel.move_sums_to(totals[0] + column - start, totals[1] + column - start);
  };
  walk<T, Kernel, false>(args, tile, flush, [&](Index channel) {
    first[channel] = take_total<T>(totals[0]);
    second[channel] = take_total<T>(totals[1]);
  });
  if (tile.lanes == 1) return;
  // Narrow rows hold each channel in several columns, `lanes` apart.
  const Index lanes = lesser(tile.lanes, columns);
  for (Index lane = 0; lane < lanes; ++lane) {
    double first_sum = totals[0][lane];
    double second_sum = totals[1][lane];
    for (Index column = lane + lanes; column < columns; column += lanes) {
      first_sum += totals[0][column];
      second_sum += totals[1][column];
    }
    first[lane] = first_sum;
    second[lane] = second_sum;
  }
}

}  // namespace
}  // namespace mkldnn_bn::simd
