#include "pipeline.h"

#include <atomic>
#include <numeric>

#include "norm/padding.h"

namespace mkldnn_bn::simd {
namespace {

// A lone pass over this much finds room for its input and its output in a server's shared cache.
constexpr Index kCachedEvalBytes = Index{16} << 20;
// One-lane runs shorter than this are written together with their neighbours, kJoinedBytes or more
// at a time. Alone they would share too many cache lines, and leave those half streamed.
constexpr Index kShortRunBytes = 2048;
constexpr Index kJoinedBytes = 4096;
// Under this, threads that must meet to add up their sums take longer than one thread does.
constexpr Index kMeetingBytes = Index{192} << 10;
// Small groups go through the steps several at a time.
constexpr Index kBundleBytes = Index{128} << 10;

}  // namespace

Pipeline::Pipeline(const Shape& shape, Index width, const KernelArgs& args)
    : shape_(shape),
      tiling_(shape, width),
      args_(args),
      padded_(padded_channels(shape)),
      copies_(tiling_.constants_per_group() / shape.lanes),
      real_bytes_(shape.dtype == DType::float64 ? 8 : 4),
      // The spare vector lets the last, partial column load whole vectors of constants.
      constants_(kTables * (padded_ + kMaxWidth) * real_bytes_),
      sums_(new double[2 * padded_]),
      phases_(1) {
  args_.table_stride = padded_ * copies_ + kMaxWidth;
  if (copies_ > 1) repeated_.resize(kTables * args_.table_stride * real_bytes_);
  args_.tables = copies_ > 1 ? repeated_.data() : constants_.data();
  map_args_ = args_;
}

void Pipeline::map_from_stored_gradient() {
  map_args_.grad_output = args_.grad_residual;
  map_args_.grad_residual = nullptr;
  map_args_.residual = nullptr;
  if (!shape_.masked) map_args_.relu_bits = nullptr;
}

void Pipeline::repeat_constants(Range channels) {
  const Index lanes = shape_.lanes;
  for (Index begin = channels.begin; copies_ > 1 && begin < channels.end;) {
    const Index count = std::min(channels.end, (begin / lanes + 1) * lanes) - begin;
    const Index first = begin / lanes * lanes * copies_ + begin % lanes;
    for (Index table = 0; table < kTables; ++table) {
      const char* from = &constants_[(table * (padded_ + kMaxWidth) + begin) * real_bytes_];
      for (Index copy = 0; copy < copies_; ++copy) {
        const Index to = table * args_.table_stride + first + copy * lanes;
        std::copy_n(from, count * real_bytes_, &repeated_[to * real_bytes_]);
      }
    }
    begin += count;
  }
}

void Pipeline::then(ChannelStep step) { phases_.back().steps.push_back(std::move(step)); }

void Pipeline::then(Reduce reduce) {
  if (!partial_sums_) partial_sums_.reset(new double[2 * tiling_.chunks() * padded_]);
  phases_.push_back({reduce, {}});
}

bool Pipeline::can_stream(int team) const {
  const auto addresses = reinterpret_cast<std::uintptr_t>(map_args_.output) |
                         reinterpret_cast<std::uintptr_t>(map_args_.grad_residual);
  if (addresses % kCacheLine != 0 || padded_ != shape_.channels) return false;
  // A vector of halves is a small part of a line. With two such streams in turn, some CPUs write
  // each line in pieces, which takes several times as long.
  if (map_args_.output && map_args_.grad_residual && size_of(shape_.dtype) == 2) return false;
  const bool aligned_runs = shape_.channel_blocks == 1 || run_bytes() % kCacheLine == 0;
  if (shape_.lanes > 1) return aligned_runs && tiling_.has_whole_vectors();
  // One-lane runs are cut where they become aligned, unless a mask fixes where vectors start.
  const bool long_runs = run_bytes() >= kShortRunBytes || joins_runs(team);
  return aligned_runs || (!map_args_.relu_bits && map_args_.output && long_runs);
}

bool Pipeline::joins_runs(int team) const {
  return shape_.lanes == 1 && shape_.channel_blocks > 1 && !map_args_.relu_bits &&
         tiling_.by_group(team) && tiling_.run_length() >= tiling_.period() &&
         run_bytes() < kShortRunBytes;
}

int Pipeline::team(int threads) const {
  if (tiling_.too_small_for(threads)) return 1;
  if (bytes(shape_) < kMeetingBytes && phases_.size() > 1 && !tiling_.by_group(threads)) return 1;
  // torch starts no team for some single images, so a forked child may have come this far.
  if (shape_.batch == 1 && was_forked()) return 1;
  return threads_for(bytes(shape_), threads);
}

void Pipeline::run(Map map, int threads) {
  threads = team(threads);
  const bool lone_pass = phases_.size() == 1 && !args_.grad_output;
  const Index cached = std::max(kStreamBytesPerThread * threads, lone_pass ? kCachedEvalBytes : 0);
  const bool in_place = args_.output == args_.grad_output;  // so each line is in the cache anyway
  map_args_.stream = bytes(shape_) * shape_.in_turn > cached && !in_place && can_stream(threads);
  parallel(threads, [&](Worker worker) {
    const Range groups = tiling_.groups_of(worker);
    if (!tiling_.by_group(worker.team)) {
      const Range pools = worker.share(shape_.channels / shape_.pooled);
      run_part(map, tiling_.items_of(worker),
               {pools.begin * shape_.pooled, pools.end * shape_.pooled}, worker);
    } else if (shape_.lanes == 1 && shape_.channel_blocks > 1 && phases_.size() == 1) {
      // With nothing to sum, the tensor can be walked in the order that it lies in memory.
      run_joined(map, groups);
    } else {
      run_groups(map, groups, joins_runs(worker.team));
    }
    // Streaming stores are weakly ordered.
    if (map_args_.stream) std::atomic_thread_fence(std::memory_order_seq_cst);
  });
}

void Pipeline::run_groups(Map map, Range groups, bool joined) {
  Index together = std::max(kBundleBytes / (bytes(shape_) / shape_.channel_blocks), Index{1});
  if (joined) {
    const Index whole_lines = kCacheLine / std::gcd(run_bytes(), kCacheLine);
    together = round_up(std::max(together, kJoinedBytes / run_bytes()), whole_lines);
  }
  together = round_up(together, tiling_.unit());
  for (Index begin = groups.begin; begin < groups.end; begin += together) {
    const Range bundle{begin, std::min(begin + together, groups.end)};
    const Range channels{bundle.begin * shape_.lanes, bundle.end * shape_.lanes};
    if (joined) {
      run_joined(map, bundle);
    } else {
      run_part(map, tiling_.items_of_groups(bundle), channels, {0, 1});
    }
  }
}

// Sums one-lane groups one by one, and then maps them together, an image at a time.
void Pipeline::run_joined(Map map, Range groups) {
  if (groups.begin == groups.end) return;
  run_part(nullptr, tiling_.items_of_groups(groups), groups, {0, 1});
  for (Index image = 0; map && image < shape_.batch; ++image) {
    map(map_args_, tiling_.across_groups(image, groups));
  }
}

void Pipeline::run_part(Map map, Range items, Range channels, Worker worker) {
  channels.end = std::min(channels.end, shape_.channels);
  const Index lanes = shape_.lanes;
  for (const Phase& phase : phases_) {
    if (phase.reduce) {
      worker.barrier();
      const bool whole = lanes == 1 && tiling_.chunks() == 1;
      (this->*(whole ? &Pipeline::reduce_channels : &Pipeline::reduce_chunks))(phase.reduce, items);
      worker.barrier();
      if (!whole) add_chunks(channels);
    }
    for (const ChannelStep& step : phase.steps) step(channels);
    repeat_constants(channels);
  }
  if (!map) return;
  worker.barrier();
  // After a sum over more than a bundle, what was read last is what the cache still holds.
  const bool bundled = worker.team == 1 && channels.end - channels.begin > lanes;
  tiling_.for_each_piece(items, phases_.size() > 1 && !bundled, [&](const Piece& piece) {
    map(map_args_, piece.tile);
    if (piece.group + 1 < shape_.channel_blocks) return;
    clear_padding(shape_, args_.output, piece.positions);
    clear_padding(shape_, args_.grad_residual, piece.positions);
  });
}

void Pipeline::reduce_chunks(Reduce reduce, Range items) {
  const Index lanes = shape_.lanes;
  tiling_.for_each_piece(items, false, [&](const Piece& piece) {
    const Index chunk = piece.group * tiling_.chunks() + piece.chunk;
    double* first = &partial_sums_[chunk * 2 * lanes + piece.tile.first_column];
    reduce(args_, piece.tile, first, first + lanes);
  });
}

// Each item is a whole channel, and may be so short that working out its place would show.
void Pipeline::reduce_channels(Reduce reduce, Range channels) {
  for (; shape_.batch == 1 && channels.begin < channels.end; channels.begin += kMaxColumns) {
    const Range some{channels.begin, std::min(channels.begin + kMaxColumns, channels.end)};
    reduce(args_, tiling_.across_groups(0, some), &sums_[some.begin], &sums_[padded_ + some.begin]);
  }
  if (channels.begin >= channels.end) return;
  Tile tile = tiling_.piece({channels.begin, channels.begin + 1}).tile;
  for (Index c = channels.begin; c < channels.end; ++c) {
    reduce(args_, tile, &sums_[c], &sums_[padded_ + c]);
    tile.offset += tile.length;
    tile.mask_offset += shape_.masked ? 0 : tile.runs * tile.mask_stride;
    ++tile.constants;
  }
}

// The totals grow on the stack, because neighbouring threads' totals may share a cache line.
void Pipeline::add_chunks(Range channels) {
  constexpr Index kTogether = 256;
  const Index lanes = shape_.lanes;
  for (Index begin = channels.begin; begin < channels.end;) {
    const Index group = begin / lanes;
    const Index count = std::min({channels.end, (group + 1) * lanes, begin + kTogether}) - begin;
    for (Index which = 0; which < 2; ++which) {
      double total[kTogether];
      const double* part =
          &partial_sums_[(group * tiling_.chunks() * 2 + which) * lanes + begin - group * lanes];
      std::copy_n(part, count, total);
      for (Index chunk = 1; chunk < tiling_.chunks(); ++chunk) {
#pragma omp simd
        for (Index i = 0; i < count; ++i) total[i] += part[chunk * 2 * lanes + i];
      }
      std::copy_n(total, count, &sums_[which * padded_ + begin]);
    }
    begin += count;
  }
}

}  // namespace mkldnn_bn::simd
