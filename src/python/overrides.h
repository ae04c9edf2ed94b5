#pragma once

#include <pybind11/pybind11.h>

namespace mkldnn_bn::python {

void bind_overrides(pybind11::module_& module);

}  // namespace mkldnn_bn::python
