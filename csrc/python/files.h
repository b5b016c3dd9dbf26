// A storage's own operations, for the files of other formats, which Python parses and writes.
#pragma once

#include <pybind11/pybind11.h>

namespace ckptstore::python {

void bind_files(pybind11::module_& module);

}  // namespace ckptstore::python
