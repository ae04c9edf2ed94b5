#include "dispatch.h"

#include <atomic>
#include <stdexcept>

namespace mkldnn_bn::simd {
namespace {

struct Build {
  const char* name;
  Index lanes;
  KernelFactory* norm;
  fused::KernelFactory* fused;
  dense::KernelFactory* dense;
  depthwise::KernelFactory* depthwise;
  pool::KernelFactory* pool;
  random::KernelFactory* random;
};

#define MKLDNN_BN_BUILD(isa, lanes)                                          \
  Build {                                                                    \
    #isa, lanes, isa##_kernels, fused::isa##_kernels, dense::isa##_kernels,  \
        depthwise::isa##_kernels, pool::isa##_kernels, random::isa##_kernels \
  }

const std::vector<Build>& builds() {
  static const auto supported = [] {
    std::vector<Build> list;
#ifdef MKLDNN_BN_PORTABLE16
    list.push_back(MKLDNN_BN_BUILD(portable16, 16));
#endif
    list.push_back(MKLDNN_BN_BUILD(baseline, 4));
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return list;
    list.push_back(MKLDNN_BN_BUILD(avx2, 8));  // F16C came before AVX2 on every CPU
#ifndef MKLDNN_BN_WITHOUT_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      list.push_back(MKLDNN_BN_BUILD(avx512, 16));
    }
#endif
#endif
    return list;
  }();
  return supported;
}

std::atomic<const Build*>& current() {
  static std::atomic<const Build*> build{&builds().back()};
  return build;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Build& build : builds()) names.emplace_back(build.name);
  return names;
}

std::string current_isa() { return current().load()->name; }

Index lanes() { return current().load()->lanes; }

void select_isa(const std::string& name) {
  for (const Build& build : builds()) {
    if (name == build.name) return current().store(&build);
  }
  throw std::invalid_argument("no kernels for '" + name + "' can run on this CPU");
}

Kernels select_kernels(DType dtype, Activation activation, Bits bits) {
  return current().load()->norm(dtype, activation, bits);
}

fused::Kernels select_kernels(const fused::Choice& choice) {
  return current().load()->fused(choice);
}

dense::Kernels select_kernels(const dense::Choice& choice) {
  return current().load()->dense(choice);
}

depthwise::Kernels select_kernels(const depthwise::Choice& choice) {
  return current().load()->depthwise(choice);
}

pool::Kernels select_kernels(const pool::Choice& choice) { return current().load()->pool(choice); }

random::Kernels select_kernels(const random::Choice& choice) {
  return current().load()->random(choice);
}

}  // namespace mkldnn_bn::simd
