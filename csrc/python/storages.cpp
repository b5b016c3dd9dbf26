#include "python/callback_storage.h"
#include "python/convert.h"
#include "storage/storage.h"

namespace ckptstore::python {

void bind_storages(py::module_& module) {
  const py::class_<Storage, std::shared_ptr<Storage>> storage(module, "Storage");
  module.def("posix_storage", &posix_storage);
  module.def("callback_storage", &callback_storage);
  translate_interruptions();
}

}  // namespace ckptstore::python
