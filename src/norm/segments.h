// A batch whose segments have statistics of their own. Each is a call of the plain kernels.
#pragma once

#include "problem.h"

namespace mkldnn_bn::segmented {

void forward(const Problem& problem, const Forward& call);
void backward(const Problem& problem, const Backward& call);

Index relu_bits_bytes(const Problem& problem);
// Returns how many segments count as a batch: those that `skip_nonfinite` does not reject.
Index update_running_statistics(const Problem& problem, const Forward& call);
// From the sums of all segments. Either gradient may be null.
void store_parameter_gradients(const PreparedNorm& norm, const double* sums, void* grad_weight,
                               void* grad_bias);

}  // namespace mkldnn_bn::segmented
