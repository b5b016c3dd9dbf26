#include "simulated_storage.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "engine/cleanup.h"
#include "format/file_names.h"
#include "util/error.h"

namespace ckptstore {

class SimulatedStorage::Reader : public ReadableFile {
 public:
  explicit Reader(std::shared_ptr<Node> node) : node_(std::move(node)) {}
  uint64_t size() const override { return node_->data.size(); }
  void read(uint64_t offset, uint64_t length, std::byte* to) const override {
    if (offset + length > size()) throw_corrupt("it is truncated");
    std::memcpy(to, node_->data.data() + offset, length);
  }

 private:
  std::shared_ptr<Node> node_;
};

class SimulatedStorage::Writer : public WritableFile {
 public:
  Writer(SimulatedStorage& storage, std::shared_ptr<Node> node, bool durable)
      : storage_(storage), node_(std::move(node)), durable_(durable) {}
  void write(uint64_t offset, uint64_t size, const std::byte* from) override {
    storage_.run("write", [&] {
      node_->data.resize(std::max<size_t>(node_->data.size(), offset + size));
      std::memcpy(node_->data.data() + offset, from, size);
    });
  }
  void finish() override {
    storage_.run("finish", [&] {
      node_->synced = durable_ && !(storage_.skips_sync && storage_.skips_sync());
    });
  }

 private:
  SimulatedStorage& storage_;
  std::shared_ptr<Node> node_;
  bool durable_;
};

void SimulatedStorage::run(const std::string& operation, const std::function<void()>& effect) {
  if (before) before(operation);
  effect();
  if (after) after(operation);
}

std::shared_ptr<SimulatedStorage::Node> SimulatedStorage::existing(const std::string& path) {
  const auto found = live_.find(path);
  if (found == live_.end()) throw Error(ErrorKind::kNotFound, "no " + path, ENOENT);
  return found->second;
}

std::shared_ptr<SimulatedStorage> SimulatedStorage::after_power_cut(std::mt19937& random) {
  auto rebooted = std::make_shared<SimulatedStorage>();
  Names paths = live_;
  paths.insert(durable_.begin(), durable_.end());
  for (const auto& entry : paths) {
    const std::string& path = entry.first;
    const Names& view = random() % 2 == 0 ? live_ : durable_;
    if (view.count(path) == 0 || rebooted->live_.count(parent_path(path)) == 0) continue;
    Node node = *view.at(path);
    if (!node.synced) node.data.assign(random() % (node.data.size() + 1), '\0');
    node.synced = true;
    rebooted->live_[path] = std::make_shared<Node>(node);
  }
  rebooted->durable_ = rebooted->live_;
  return rebooted;
}

size_t SimulatedStorage::file_count() {
  return std::count_if(live_.begin(), live_.end(),
                       [](const auto& entry) { return !entry.second->is_directory; });
}

std::unique_ptr<ReadableFile> SimulatedStorage::open(const std::string& path) {
  std::shared_ptr<Node> node;
  run("open", [&] { node = existing(path); });
  return std::make_unique<Reader>(node);
}

std::unique_ptr<WritableFile> SimulatedStorage::create(const std::string& path,
                                                       const CreateOptions& options) {
  auto node = std::make_shared<Node>();
  run("create", [&] {
    existing(parent_path(path));
    if (!live_.emplace(path, node).second) throw Error(ErrorKind::kExists, path, EEXIST);
  });
  return std::make_unique<Writer>(*this, node, options.durable);
}

std::optional<FileStatus> SimulatedStorage::status(const std::string& path) {
  std::optional<FileStatus> found;
  run("status", [&] {
    if (live_.count(path) != 0) found = {live_[path]->is_directory, seconds_since_1970()};
  });
  return found;
}

std::vector<std::string> SimulatedStorage::list(const std::string& directory) {
  std::vector<std::string> names;
  run("list", [&] {
    existing(directory);
    for (const auto& entry : live_) {
      const std::string& path = entry.first;
      if (parent_path(path) == directory) names.push_back(path.substr(path.rfind('/') + 1));
    }
  });
  return names;
}

void SimulatedStorage::remove(const std::string& path) {
  run("remove", [&] { live_.erase(path); });
}

void SimulatedStorage::move(const std::string& from, const std::string& to, bool may_replace) {
  run("commit", [&] {
    const auto node = existing(from);
    if (!may_replace && live_.count(to) != 0) throw Error(ErrorKind::kExists, to, EEXIST);
    live_[to] = node;
    live_.erase(from);
  });
}

void SimulatedStorage::publish(const std::string& from, const std::string& to) {
  move(from, to, false);
}

void SimulatedStorage::replace(const std::string& from, const std::string& to) {
  move(from, to, true);
}

bool SimulatedStorage::make_directory(const std::string& path) {
  bool made = false;
  run("make_directory",
      [&] { made = live_.emplace(path, std::make_shared<Node>(Node{true, true, ""})).second; });
  return made;
}

void SimulatedStorage::remove_directory_if_empty(const std::string& path) {
  run("remove_directory", [&] {
    const auto is_inside = [&](const auto& entry) { return parent_path(entry.first) == path; };
    if (std::none_of(live_.begin(), live_.end(), is_inside)) live_.erase(path);
  });
}

void SimulatedStorage::sync_directory(const std::string& path) {
  run("sync_directory", [&] {
    if (skips_sync && skips_sync()) return;
    for (auto entry = durable_.begin(); entry != durable_.end();) {
      entry = parent_path(entry->first) == path ? durable_.erase(entry) : std::next(entry);
    }
    for (const auto& entry : live_) {
      if (parent_path(entry.first) == path) durable_.insert(entry);
    }
  });
}

}  // namespace ckptstore
