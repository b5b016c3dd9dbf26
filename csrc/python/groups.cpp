#include <pybind11/stl.h>

#include "engine/group_save.h"
#include "python/convert.h"

namespace ckptstore::python {

void bind_groups(py::module_& module) {
  py::class_<GroupSave>(module, "GroupSave")
      .def(py::init([](std::shared_ptr<Storage> storage, const std::string& directory,
                       const SaveOptions& options, uint64_t rank, uint64_t size, double timeout,
                       const std::optional<std::string>& attempt) {
        return without_gil([&] {
          return std::make_unique<GroupSave>(std::move(storage), directory,
                                             Membership{rank, size, timeout}, options, attempt);
        });
      }))
      .def("attempt", &GroupSave::attempt)
      .def("run",
           [](GroupSave& self, const Sources& sources, const Ties& ties, size_t threads,
              py::handle progress) {
             const Workers workers = to_workers(threads, progress);
             return to_dict(without_gil([&] { return self.run(sources.list, ties, workers); }));
           })
      .def("give_up", [](GroupSave& self, const std::string& cause) {
        without_gil([&] { self.give_up(cause); });
      });
}

}  // namespace ckptstore::python
