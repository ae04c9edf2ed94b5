// Chooses, at run time, among the builds of the kernels.
#pragma once

#include <string>
#include <vector>

#include "conv/dense/kernels.h"
#include "conv/depthwise/kernels.h"
#include "norm/kernels.h"
#include "pool/kernels.h"
#include "random/kernels.h"

namespace mkldnn_bn::simd {

// The builds that this CPU can run, narrowest first. "portable16", present only in development
// builds, is the 16-lane code compiled for any CPU.
std::vector<std::string> available_isas();
std::string current_isa();
void select_isa(const std::string& name);
// The float32 values in one of its vectors.
Index lanes();

Kernels select_kernels(DType dtype, Activation activation, Bits bits);
fused::Kernels select_kernels(const fused::Choice& choice);
dense::Kernels select_kernels(const dense::Choice& choice);
depthwise::Kernels select_kernels(const depthwise::Choice& choice);
pool::Kernels select_kernels(const pool::Choice& choice);
random::Kernels select_kernels(const random::Choice& choice);

}  // namespace mkldnn_bn::simd
