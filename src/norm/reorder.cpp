// Reorders wait on memory, so 16-byte vectors, which every CPU has, are wide enough.
#include "reorder.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/threading.h"
#include "kernels.h"

#define MKLDNN_BN_VECTOR_BYTES 16
#include "simd/vec.h"

namespace mkldnn_bn::simd {
namespace {

constexpr Index kSpanElements = 4096;  // of one item of work in NCHW
constexpr Index kSpanPositions = 32;   // moved together in channels-last
constexpr Index kSpanGroups = 8;       // read side by side

// A matrix whose rows are contiguous, addressed in elements of `Size` bytes.
template <int Size, class Byte>
struct Matrix {
  Byte* data;
  Index stride;

  [[nodiscard]] Byte* at(Index row, Index column) const {
    return data + (row * stride + column) * Size;
  }
};

template <class T, std::size_t... I>
void transpose_square(Matrix<sizeof(T), const char> from, Matrix<sizeof(T), char> to,
                      std::index_sequence<I...> /*lanes*/) {
  constexpr std::size_t n = sizeof...(I);
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef T Row __attribute__((vector_size(16)));
  Row rows[n];
  (std::memcpy(&rows[I], from.at(I, 0), sizeof(Row)), ...);
  // Interleaving the upper half of the rows with the lower, log2(n) times, transposes them.
#pragma GCC unroll 3
  for (std::size_t round = 1; round < n; round *= 2) {
    const auto low = [](Row a, Row b) { return Row{(I % 2 ? b : a)[I / 2]...}; };
    const auto high = [](Row a, Row b) { return Row{(I % 2 ? b : a)[n / 2 + I / 2]...}; };
    const Row next[n] = {(I % 2 ? high(rows[I / 2], rows[n / 2 + I / 2])
                                : low(rows[I / 2], rows[n / 2 + I / 2]))...};
    ((rows[I] = next[I]), ...);
  }
  (std::memcpy(to.at(I, 0), &rows[I], sizeof(Row)), ...);
}

template <class T>
void transpose(Matrix<sizeof(T), const char> from, Matrix<sizeof(T), char> to, Index rows,
               Index columns) {
  constexpr Index n = 16 / sizeof(T);
  if (rows < n || columns < n) {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) {
        std::memcpy(to.at(column, row), from.at(row, column), sizeof(T));
      }
    }
    return;
  }
  // Squares at the edges overlap their neighbours. The writes advance along the longer side.
  const auto square = [&](Index row, Index column) {
    row = std::min(row, rows - n);
    column = std::min(column, columns - n);
    transpose_square<T>({from.at(row, column), from.stride}, {to.at(column, row), to.stride},
                        std::make_index_sequence<n>());
  };
  if (rows < columns) {
    for (Index column = 0; column < columns; column += n) {
      for (Index row = 0; row < rows; row += n) square(row, column);
    }
  } else {
    for (Index column = 0; column < columns; column += n) {
      for (Index row = 0; row < rows; row += n) square(row, column);
    }
  }
}

template <class T>
void transpose_share(const Matrices& m, void* destination, Worker worker) {
  constexpr Index kSide = 64;  // of the squares that threads share out
  const Index down = ceil_div(m.rows, kSide), across = ceil_div(m.columns, kSide);
  const Range items = worker.share(m.count * across * down);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index which = item / down / across;
    const Index column = item / down % across * kSide, row = item % down * kSide;
    const Matrix<sizeof(T), const char> from{
        static_cast<const char*>(m.data) + which * m.stride * m.itemsize, m.row_stride};
    const Matrix<sizeof(T), char> to{static_cast<char*>(destination), m.rows};
    transpose<T>({from.at(row, column), from.stride},
                 {to.at(which * m.columns + column, row), to.stride}, std::min(kSide, m.rows - row),
                 std::min(kSide, m.columns - column));
  }
}

// A conversion in either direction.
struct Reorder {
  Shape dense;
  Shape blocked;
  bool blocking;
  const char* source;
  char* destination;
};

template <class T>
void reorder_planar(const Reorder& job, Worker worker) {
  constexpr Index size = sizeof(T);
  const Shape& blocked = job.blocked;
  const Index block = blocked.lanes;
  const Index span = kSpanElements / block;
  const Index spans = ceil_div(blocked.spatial, span);
  const Range items = worker.share(blocked.batch * blocked.channel_blocks * spans);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index image = item / (blocked.channel_blocks * spans);
    const Index group = item / spans % blocked.channel_blocks;
    const Index start = item % spans * span;
    const Index positions = std::min(span, blocked.spatial - start);
    const Index channels = std::min(block, blocked.channels - group * block);
    const Index in_blocked = (item / spans * blocked.spatial + start) * block * size;
    const Index in_dense =
        ((image * blocked.channels + group * block) * blocked.spatial + start) * size;
    if (job.blocking) {
      if (channels < block) std::memset(job.destination + in_blocked, 0, positions * block * size);
      transpose<T>({job.source + in_dense, blocked.spatial}, {job.destination + in_blocked, block},
                   channels, positions);
    } else {
      transpose<T>({job.source + in_blocked, block}, {job.destination + in_dense, blocked.spatial},
                   positions, channels);
    }
  }
}

// Moves blocks of `BlockBytes` for a few positions at a time, writing in memory order, while it
// prefetches the next positions.
template <Index BlockBytes>
void reorder_channels_last(const Reorder& job, Worker worker, bool stream) {
  const Shape& blocked = job.blocked;
  const Index row_bytes = blocked.channels * size_of(blocked.dtype);
  const Index group_bytes = blocked.spatial * BlockBytes;
  const Index whole_groups = row_bytes / BlockBytes;
  const Index rest = row_bytes % BlockBytes;
  const auto move = [stream](char* to, const char* from) {
#pragma GCC unroll 8
    for (Index i = 0; i < BlockBytes; i += kBytes) {
      const auto vector = load<Words>(from + i);
      stream ? store_streaming(to + i, vector) : store(to + i, vector);
    }
  };
  for (Range left = worker.share(values_per_channel(blocked)); left.begin < left.end;) {
    const Index image = left.begin / blocked.spatial;
    const Index start = left.begin % blocked.spatial;
    const Index positions = std::min(
        {kSpanPositions - start % kSpanPositions, blocked.spatial - start, left.end - left.begin});
    left.begin += positions;
    const Index in_dense = (image * blocked.spatial + start) * row_bytes;
    const Index in_blocked = image * blocked.channel_blocks * group_bytes + start * BlockBytes;
    const char* from = job.source + (job.blocking ? in_dense : in_blocked);
    char* to = job.destination + (job.blocking ? in_blocked : in_dense);
    if (job.blocking) {
      Index ahead = positions * row_bytes;
      for (Index group = 0; group < whole_groups; ++group) {
        for (Index i = 0; i < positions; ++i, ahead += BlockBytes) {
          prefetch(from, ahead);
          move(to + group * group_bytes + i * BlockBytes,
               from + i * row_bytes + group * BlockBytes);
        }
      }
    } else {
      for (Index first = 0; first < whole_groups; first += kSpanGroups) {
        for (Index i = 0; i < positions; ++i) {
          for (Index group = first; group < std::min(first + kSpanGroups, whole_groups); ++group) {
            const char* block = from + group * group_bytes + i * BlockBytes;
            prefetch(block, positions * BlockBytes);
            move(to + i * row_bytes + group * BlockBytes, block);
          }
        }
      }
    }
    for (Index i = 0; rest > 0 && i < positions; ++i) {
      const Index dense_end = i * row_bytes + whole_groups * BlockBytes;
      const Index last_block = whole_groups * group_bytes + i * BlockBytes;
      if (job.blocking) std::memset(to + last_block, 0, BlockBytes);
      std::memcpy(to + (job.blocking ? last_block : dense_end),
                  from + (job.blocking ? dense_end : last_block), rest);
    }
  }
  if (stream) std::atomic_thread_fence(std::memory_order_seq_cst);
}

}  // namespace

void reorder(const Shape& from, const void* source, const Shape& to, void* destination,
             int threads) {
  const bool blocking = to.layout == Layout::blocked;
  const Reorder job{blocking ? from : to, blocking ? to : from, blocking,
                    static_cast<const char*>(source), static_cast<char*>(destination)};
  const Index size = size_of(from.dtype);
  const Index block_bytes = job.blocked.lanes * size;
  threads = threads_for(bytes(to), threads);
  const bool stream = bytes(to) > kStreamBytesPerThread * threads &&
                      to.channels % job.blocked.lanes == 0 &&
                      reinterpret_cast<std::uintptr_t>(destination) % kCacheLine == 0 &&
                      (blocking ? to.spatial * block_bytes : to.channels * size) % kCacheLine == 0;
  parallel(threads, [&](Worker worker) {
    if (job.dense.layout == Layout::planar) {
      if (size == 2) reorder_planar<std::uint16_t>(job, worker);
      if (size == 4) reorder_planar<std::uint32_t>(job, worker);
      if (size == 8) reorder_planar<std::uint64_t>(job, worker);
    } else {
      if (block_bytes == 16) reorder_channels_last<16>(job, worker, stream);
      if (block_bytes == 32) reorder_channels_last<32>(job, worker, stream);
      if (block_bytes == 64) reorder_channels_last<64>(job, worker, stream);
      if (block_bytes == 128) reorder_channels_last<128>(job, worker, stream);
    }
  });
}

void transpose(const Matrices& from, void* destination, int threads) {
  const Index nbytes = from.count * from.rows * from.columns * from.itemsize;
  parallel(threads_for(nbytes, threads), [&](Worker worker) {
    if (from.itemsize == 2) transpose_share<std::uint16_t>(from, destination, worker);
    if (from.itemsize == 4) transpose_share<std::uint32_t>(from, destination, worker);
    if (from.itemsize == 8) transpose_share<std::uint64_t>(from, destination, worker);
  });
}

}  // namespace mkldnn_bn::simd
