// Stored tensors, as Python sees them. Everything here needs the GIL.
#pragma once

#include <pybind11/numpy.h>

#include <functional>
#include <memory>
#include <vector>

#include "format/table.h"
#include "python/convert.h"

namespace ckptstore::python {

// The fields of a TensorInfo: name, dtype name, item size, shape, and the row that holds its data.
py::tuple to_entry(const std::string& name, const Tensor& stored, uint64_t stored_row);

// NumPy arrays that own what load_tensors returned.
py::list to_arrays(const std::vector<Tensor>& tensors,
                   const std::vector<std::shared_ptr<std::byte>>& memory,
                   const std::function<py::dtype(size_t)>& dtype_of);

}  // namespace ckptstore::python
