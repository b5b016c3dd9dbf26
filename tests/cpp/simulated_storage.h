#pragma once

#include <functional>
#include <map>
#include <random>
#include <string>

#include "storage/storage.h"

namespace ckptstore {

// A file system in memory that knows what has been synced, and fails where a test tells it to.
// For one worker thread at a time.
class SimulatedStorage : public Storage {
 public:
  // Called before and after each operation, with its name. It may throw.
  using Hook = std::function<void(const std::string& operation)>;
  Hook before;
  Hook after;
  // Whether to skip a sync while reporting success.
  std::function<bool()> skips_sync;

  // What a power cut now could leave. Each unsynced change of a name may or may not have reached
  // the disk, in any order, and unsynced data is garbled.
  std::shared_ptr<SimulatedStorage> after_power_cut(std::mt19937& random);
  size_t file_count();

  std::unique_ptr<ReadableFile> open(const std::string& path) override;
  std::unique_ptr<WritableFile> create(const std::string& path,
                                       const CreateOptions& options) override;
  std::optional<FileStatus> status(const std::string& path) override;
  std::vector<std::string> list(const std::string& directory) override;
  void remove(const std::string& path) override;
  void publish(const std::string& from, const std::string& to) override;
  void replace(const std::string& from, const std::string& to) override;
  bool make_directory(const std::string& path) override;
  void remove_directory_if_empty(const std::string& path) override;
  void sync_directory(const std::string& path) override;
  std::string host_name() override { return "simulated"; }
  std::unique_ptr<Claim> claim(const std::string& /*path*/) override { return nullptr; }
  bool is_unclaimed(const std::string& /*path*/) override { return claims_look_free; }

  bool claims_look_free = false;

 private:
  struct Node {
    bool is_directory = false;
    bool synced = false;
    std::string data;
  };
  using Names = std::map<std::string, std::shared_ptr<Node>>;
  class Reader;
  class Writer;

  void run(const std::string& operation, const std::function<void()>& effect);
  std::shared_ptr<Node> existing(const std::string& path);
  void move(const std::string& from, const std::string& to, bool may_replace);

  Names live_{{"/", std::make_shared<Node>(Node{true, true, ""})}};
  Names durable_ = live_;
};

}  // namespace ckptstore
