#include "python/arrays.h"

namespace ckptstore::python {
namespace {

using Owner = std::shared_ptr<std::byte>;

py::capsule to_capsule(const Owner& memory) {
  auto owner = std::make_unique<Owner>(memory);
  py::capsule capsule(owner.get(),
                      [](void* held) { std::default_delete<Owner>()(static_cast<Owner*>(held)); });
  std::ignore = owner.release();
  return capsule;
}

// py::array's constructor would make two vectors for each array.
py::object to_array(const Tensor& tensor, py::dtype dtype, std::byte* data, py::object base) {
  if (static_cast<uint64_t>(dtype.itemsize()) != tensor.dtype.item_size) {
    throw py::value_error("the dtype's item size is not the tensor's");
  }
  static_assert(sizeof(Py_intptr_t) == sizeof(uint64_t));
  const auto& numpy = py::detail::npy_api::get();
  auto array = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, dtype.release().ptr(), static_cast<int>(tensor.shape.size()),
      reinterpret_cast<const Py_intptr_t*>(tensor.shape.data()), nullptr, data,
      py::detail::npy_api::NPY_ARRAY_WRITEABLE_, nullptr));
  if (!array || numpy.PyArray_SetBaseObject_(array.ptr(), base.release().ptr()) != 0) {
    throw py::error_already_set();
  }
  return array;
}

}  // namespace

py::tuple to_entry(const std::string& name, const Tensor& stored, uint64_t stored_row) {
  // Interned, since rows share a few dtypes, whose descriptions may be long.
  PyObject* dtype = to_text(stored.dtype.name).release().ptr();
  PyUnicode_InternInPlace(&dtype);
  return py::make_tuple(to_text(name), py::reinterpret_steal<py::str>(dtype),
                        stored.dtype.item_size, to_tuple(stored.shape), stored_row);
}

py::list to_arrays(const std::vector<Tensor>& tensors, const std::vector<Owner>& memory,
                   const std::function<py::dtype(size_t)>& dtype_of) {
  py::list arrays(tensors.size());
  py::object base;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool same_slab =
        i > 0 && !memory[i].owner_before(memory[i - 1]) && !memory[i - 1].owner_before(memory[i]);
    if (!same_slab) base = to_capsule(memory[i]);
    arrays[i] = to_array(tensors[i], dtype_of(i), memory[i].get(), base);
  }
  return arrays;
}

}  // namespace ckptstore::python
