// Every activation: its name in Python, and its struct in simd/activations.h.
#pragma once

#define MKLDNN_BN_ACTIVATIONS(EACH) \
  EACH(none, Identity)              \
  EACH(relu, Relu)                  \
  EACH(relu6, Relu6)                \
  EACH(leaky_relu, LeakyRelu)       \
  EACH(silu, Silu)                  \
  EACH(hardswish, Hardswish)        \
  EACH(gelu, Gelu)                  \
  EACH(gelu_tanh, GeluTanh)         \
  EACH(mish, Mish)                  \
  EACH(elu, Elu)                    \
  EACH(prelu, LeakyRelu)
