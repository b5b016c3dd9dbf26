#include <pybind11/stl.h>

#include <cstdio>
#include <cstdlib>

#include "engine/save.h"
#include "engine/snapshot.h"
#include "python/convert.h"

namespace ckptstore::python {
namespace {

struct Sources {
  std::vector<Source> list;
  py::object owner;  // keeps their memory and their fetch functions alive
};

Fetch to_fetch(py::handle fetch) {
  return [fetch](uint64_t first, uint64_t size, std::byte* to) {
    const WithGil gil;
    fetch(first, py::memoryview::from_memory(to, static_cast<py::ssize_t>(size), false));
  };
}

// Each item is (name, dtype name, item size, array or Memory).
Sources to_sources(const py::tuple& items) {
  Sources sources{{}, items};
  sources.list.reserve(items.size());
  for (const py::handle item : items) {
    const auto fields = item.cast<py::tuple>();
    Source& source = sources.list.emplace_back();
    source.name = fields[0].cast<std::string>();
    source.dtype = {fields[1].cast<std::string>(), fields[2].cast<uint64_t>()};
    Memory memory = to_memory(fields[3], source.dtype.item_size);
    source.shape = std::move(memory.shape);
    source.view = std::move(memory.view);
    if (memory.fetch) source.fetch = to_fetch(memory.fetch);
  }
  prepare_sources(sources.list);
  return sources;
}

Sources snapshot(const py::object& arena, const Sources& sources, size_t threads) {
  auto& memory = arena.cast<Arena&>();
  const Workers workers = to_workers(threads, Py_None);
  return {without_gil([&] { return memory.snapshot(sources.list, workers); }), arena};
}

py::dict save_sources(const std::string& directory, const Sources& sources,
                      std::map<std::string, std::string> sections, std::optional<uint64_t> step,
                      Metrics metrics, std::optional<Ranking> ranking, bool overwrite, bool durable,
                      uint64_t shard_size, size_t threads, py::handle progress) {
  const SaveOptions options{std::move(sections), step,    std::move(metrics), std::move(ranking),
                            overwrite,           durable, shard_size};
  const Workers workers = to_workers(threads, progress);
  return to_dict(without_gil(
      [&] { return save(*posix_storage(), directory, sources.list, options, workers); }));
}

// Python's own exit handlers cannot change the exit status. This runs after all of them.
void fail_at_exit() {
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace

void bind_saving(py::module_& module) {
  using py::literals::operator""_a;

  py::class_<Sources>(module, "Sources").def(py::init(&to_sources));
  py::class_<Arena>(module, "Arena")
      .def(py::init())
      .def("snapshot", &snapshot)
      .def("release", &Arena::release);
  module.def("save", &save_sources, "directory"_a, "sources"_a, "sections"_a, "step"_a, "metrics"_a,
             "ranking"_a, "overwrite"_a, "durable"_a, "shard_size"_a, "threads"_a, "progress"_a);
  module.def("fail_at_exit", &fail_at_exit);
}

}  // namespace ckptstore::python
