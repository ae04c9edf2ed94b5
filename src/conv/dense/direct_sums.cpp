#include "direct_sums.h"

namespace mkldnn_bn::dense {
namespace {

Matrix take_matrix(Scratch& scratch, Index strips, Index floats) {
  return {scratch.take(strips * padded(floats)), padded(floats)};
}

}  // namespace

DirectSums::DirectSums(const Pass& pass, const Kernels& kernels, const Tensors& tensors,
                       const Locality& locality, const Weights& weights, Index strips,
                       Index patches, Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      tensors_(tensors),
      locality_(locality),
      mover_(weights),
      sums_per_patch_(strips * (places_in(pass.largest.target) + 1) * pass.lanes),
      source_(take_matrix(scratch, pass.segment / pass.lanes,
                          places_in(pass.largest.source) * pass.lanes)),
      weights_(take_matrix(scratch, strips, pass.direct_links.count() * pass.segment * pass.lanes)),
      terms_(scratch.take<Offset>(pass.direct_links.count() * pass.segment)),
      sums_(scratch.take(patches * sums_per_patch_)) {}

void DirectSums::make(const void* weight, const Block& block, Range strips, Lookahead& ahead) {
  pass_.for_each_segment({0, pass_.source_width()}, [&](Range channels) {
    for (Index index = 0; index < block.count; ++index) {
      const Findings found = locality_.findings(block.first + index);
      const Index floats = *found.sums * pass_.lanes;
      if (channels.begin == 0) std::fill_n(sums_of(index), strips.size() * floats, 0.F);
      if (*found.sums <= 1) continue;
      prepare(weight, strips, channels);
      add(block.patches[index], found, sums_of(index), ahead);
    }
  });
}

void DirectSums::prepare(const void* weight, Range strips, Range channels) {
  if (strips == strips_ && channels == channels_) return;
  strips_ = strips;
  channels_ = channels;
  pass_.direct_links.fill_offsets(terms_, {0, channels.size()}, pass_.lanes, source_.strip);
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    float* to = weights_.data + (strip - strips.begin) * weights_.strip;
    mover_.to_points(weight, strip, channels, pass_.direct_links,
                     {to, 0, channels.size() * pass_.lanes});
  }
}

void DirectSums::add(const Patch& patch, const Findings& found, float* sums,
                     Lookahead& ahead) const {
  const Index lanes = pass_.lanes;
  const Index first = pass_.first_source(strips_.begin) + channels_.begin / lanes;
  tensors_.read_source(patch, {first, first + ceil_div(channels_.size(), lanes)}, source_);
  for (const Run& run : pass_.direct_links.runs) {
    const Index begin = run.phase == 0 ? 1 : found.ends[run.phase - 1], end = found.ends[run.phase];
    const Index terms = run.links.begin * channels_.size();  // before this run's
    const Product product{source_.data,
                          {found.windows + begin - 1, end - begin},
                          {terms_ + terms, run.links.size() * channels_.size()},
                          {weights_.data + terms * lanes, weights_.strip},
                          {sums + begin * lanes, *found.sums * lanes},
                          strips_.size(),
                          0,
                          lanes,
                          true};
    if (begin < end) kernels_.multiply(product, ahead);
  }
}

void DirectSums::replace(const Block& block, Index index, Index plane, Index strip,
                         Ring target) const {
  const Findings found = locality_.findings(block.first + index);
  if (*found.sums == 0) return;
  const Patch& patch = block.patches[index];
  const auto steps = steps_of(pass_.largest.target);
  for (Index row = 0; row < patch.target[1].length(); ++row) {
    kernels_.select(sums_of(index) + strip * *found.sums * pass_.lanes,
                    {found.choices + plane * steps[0] + row * steps[1], patch.target[2].length()},
                    target.data + row * target.pitch);
  }
}

}  // namespace mkldnn_bn::dense
