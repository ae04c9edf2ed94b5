#pragma once

#include <pybind11/pybind11.h>

namespace mkldnn_bn::python {

void bind_back_ends(pybind11::module_& module);
void bind_stages(pybind11::module_& module);

}  // namespace mkldnn_bn::python
