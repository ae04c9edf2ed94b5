#include "primitives.h"

#include <list>
#include <map>
#include <tuple>

#include "base/fork_safe_mutex.h"
#include "engine.h"

namespace mkldnn_bn::onednn {
namespace {

using dnnl::memory;

const dnnl::engine& cpu() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

// Always rank 4 and from a tag: oneDNN mis-indexes ranks above 5, and compares strides even on
// dimensions of size 1. Padding is declared as real channels, so it needs no tail handling.
memory::desc describe(const Shape& shape) {
  auto tag = memory::format_tag::nchw;
  if (shape.layout == Layout::channels_last) tag = memory::format_tag::nhwc;
  if (shape.layout == Layout::blocked) {
    tag = shape.lanes == 16 ? memory::format_tag::nChw16c : memory::format_tag::nChw8c;
  }
  auto type = memory::data_type::f32;
  if (shape.dtype == DType::bfloat16) type = memory::data_type::bf16;
  if (shape.dtype == DType::float16) type = memory::data_type::f16;
  return {{shape.batch, padded_channels(shape), 1, shape.spatial}, type, tag};
}

class Cache {
 public:
  std::shared_ptr<const Primitive> get(const Shape& shape, Pass pass, int team) {
    const Key key{shape.batch,  shape.channel_blocks, shape.spatial, shape.lanes,
                  shape.layout, shape.dtype,          pass,          team};
    if (const auto found = index_.find(key); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return found->second->second;
    }
    entries_.emplace_front(key, std::make_shared<const Primitive>(shape, pass));
    index_.emplace(key, entries_.begin());
    if (entries_.size() > kCacheCapacity) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }

 private:
  using Key = std::tuple<Index, Index, Index, Index, Layout, DType, Pass, int>;
  using Entries = std::list<std::pair<Key, std::shared_ptr<const Primitive>>>;
  Entries entries_;  // most recently used first
  std::map<Key, Entries::iterator> index_;
};

Cache& cache() {
  static auto* const instance = new Cache;  // never destroyed: oneDNN may be unloaded first
  return *instance;
}

}  // namespace

Primitive::Primitive(const Shape& shape, Pass pass)
    : pass_(pass),
      data_(describe(shape)),
      vector_({padded_channels(shape)}, memory::data_type::f32, memory::format_tag::a) {
  using Flags = dnnl::normalization_flags;
  auto flags = Flags::use_scale | Flags::use_shift;
  if (pass != Pass::backward) flags |= Flags::use_global_stats;
  // With a scratchpad per call, threads can share a primitive.
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);

  const dnnl::batch_normalization_forward::primitive_desc forward(
      cpu(), dnnl::prop_kind::forward_training, data_, data_, 0.F, flags, attributes, true);
  if (!forward) return;
  const auto adopt = [&](auto descriptor) {
    if (!descriptor) return;
    // The "tbb" kernels, which take channels-last with C % 8 == 4, ignore the thread count.
    while (std::string(descriptor.impl_info_str()).find("tbb") != std::string::npos) {
      if (!descriptor.next_impl()) return;
    }
    primitive_ = dnnl::primitive(descriptor);
    scratchpad_ = descriptor.scratchpad_desc();
    name_ = descriptor.impl_info_str();
  };
  if (pass == Pass::forward) {
    adopt(forward);
  } else {
    adopt(dnnl::batch_normalization_backward::primitive_desc(cpu(), dnnl::prop_kind::backward,
                                                             data_, data_, data_, 0.F, flags,
                                                             forward, attributes, true));
  }
}

void Primitive::run(const Buffers& buffers) const {
  std::unordered_map<int, memory> args;
  const auto bind = [&](int name, const memory::desc& desc, const void* data) {
    args.emplace(name, memory(desc, cpu(), const_cast<void*>(data)));
  };
  bind(DNNL_ARG_SRC, data_, buffers.input);
  bind(DNNL_ARG_MEAN, vector_, buffers.mean);
  bind(DNNL_ARG_VARIANCE, vector_, buffers.variance);
  bind(DNNL_ARG_SCALE, vector_, buffers.scale);
  if (pass_ == Pass::forward) {
    bind(DNNL_ARG_SHIFT, vector_, buffers.shift);
    bind(DNNL_ARG_DST, data_, buffers.output);
  } else {
    bind(DNNL_ARG_DIFF_DST, data_, buffers.grad_output);
    bind(DNNL_ARG_DIFF_SRC, data_, buffers.output);
    bind(DNNL_ARG_DIFF_SCALE, vector_, buffers.grad_scale);
    bind(DNNL_ARG_DIFF_SHIFT, vector_, buffers.grad_shift);
  }
  args.emplace(DNNL_ARG_SCRATCHPAD, memory(scratchpad_, cpu()));
  dnnl::stream stream(cpu());
  primitive_.execute(stream, args);
  stream.wait();
}

std::shared_ptr<const Primitive> cached_primitive(const Shape& shape, Pass pass, int team) {
  const std::scoped_lock lock(fork_safe_mutex<Cache>());
  return cache().get(shape, pass, team);
}

std::size_t cached_primitives() {
  const std::scoped_lock lock(fork_safe_mutex<Cache>());
  return cache().size();
}

void configure(const std::string& max_isa) {
  // oneDNN's own cache would keep alive what ours has dropped.
  dnnl::set_primitive_cache_capacity(0);
  if (max_isa == "baseline") dnnl::set_max_cpu_isa(dnnl::cpu_isa::sse41);
  if (max_isa == "avx2") dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2);
}

std::string version() {
  const dnnl::version_t* v = dnnl::version();
  return std::to_string(v->major) + "." + std::to_string(v->minor) + "." + std::to_string(v->patch);
}

}  // namespace mkldnn_bn::onednn
