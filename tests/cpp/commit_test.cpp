#include <cerrno>
#include <cstring>
#include <set>

#include "check.h"
#include "engine/checkpoint.h"
#include "engine/cleanup.h"
#include "engine/load.h"
#include "engine/save.h"
#include "simulated_storage.h"

namespace ckptstore {
namespace {

using Disk = std::shared_ptr<SimulatedStorage>;

constexpr const char* kPath = "/run/step";
constexpr uint64_t kSize = 100;
constexpr size_t kFiles = 4;  // two shards, the index and the manifest
constexpr int kAbsent = -1;
constexpr int kDamaged = -2;
constexpr int kOld = 1;
constexpr int kNew = 2;
constexpr int kCutsPerMoment = 40;

void save_version(const Disk& disk, int version) {
  std::vector<std::byte> data(kSize, static_cast<std::byte>(version));
  SaveOptions options;
  options.shard_size = kSize / 2;
  Source source;
  source.name = "w";
  source.dtype = {"uint8", 1};
  source.shape = {kSize};
  source.view = {data.data(), {1}};
  save(*disk, kPath, {source}, options, {1, nullptr});
}

int version_on(const Disk& disk) {
  try {
    const Checkpoint checkpoint(disk, kPath);
    const auto data = load_tensors(checkpoint, checkpoint.all(), {1, nullptr}).at(0);
    CHECK(std::memcmp(data.get(), data.get() + 1, kSize - 1) == 0);
    return static_cast<int>(*data);
  } catch (const Error& error) {
    return error.kind() == ErrorKind::kNotFound ? kAbsent : kDamaged;
  }
}

Disk disk_with(int version) {
  auto disk = std::make_shared<SimulatedStorage>();
  if (version != kAbsent) save_version(disk, version);
  return disk;
}

struct Outcomes {
  std::set<int> during;
  std::set<int> after;
};

Outcomes cut_power_throughout(const Disk& disk, const std::function<void()>& action) {
  std::mt19937 random(0);
  Outcomes outcomes;
  const auto cut = [&](std::set<int>& found) {
    for (int i = 0; i < kCutsPerMoment; ++i)
      found.insert(version_on(disk->after_power_cut(random)));
  };
  disk->after = [&](const std::string&) { cut(outcomes.during); };
  action();
  disk->after = nullptr;
  cut(outcomes.after);
  return outcomes;
}

[[noreturn]] void fail() { throw Error(ErrorKind::kStorage, "injected", EIO); }

}  // namespace

TEST(a_power_cut_leaves_the_old_or_the_new_and_an_acknowledged_save_survives) {
  for (const int before : {kAbsent, kOld}) {
    const Disk disk = disk_with(before);
    const Outcomes outcomes = cut_power_throughout(disk, [&] { save_version(disk, kNew); });
    CHECK(outcomes.during == std::set<int>{before, kNew});
    CHECK(outcomes.after == std::set<int>{kNew});
  }
}

TEST(a_first_save_needs_every_one_of_its_syncs) {
  int skipped = 0;
  for (;; ++skipped) {
    const Disk disk = disk_with(kAbsent);
    int syncs = 0;
    disk->skips_sync = [&] { return syncs++ == skipped; };
    const Outcomes outcomes = cut_power_throughout(disk, [&] { save_version(disk, kNew); });
    if (syncs <= skipped) break;
    CHECK(outcomes.during.count(kDamaged) != 0 || outcomes.after != std::set<int>{kNew});
  }
  CHECK(skipped == kFiles + 4);  // the directory twice, and its two parents
}

TEST(a_power_cut_during_a_removal_leaves_the_whole_checkpoint_or_none) {
  const Disk disk = disk_with(kOld);
  const Outcomes outcomes = cut_power_throughout(disk, [&] { remove_checkpoint(*disk, kPath); });
  CHECK(outcomes.during == std::set<int>{kAbsent, kOld});
  CHECK(outcomes.after == std::set<int>{kAbsent});
  CHECK(disk->file_count() == 0);
}

// Once or from then on, and before or after the operation has taken effect.
TEST(any_operation_may_fail) {
  for (const int before : {kAbsent, kOld}) {
    for (int mode = 0; mode < 4; ++mode) {
      const bool persistent = mode % 2 == 1;
      for (int failing = 0;; ++failing) {
        const Disk disk = disk_with(before);
        int count = 0;
        (mode < 2 ? disk->before : disk->after) = [&](const std::string&) {
          const int number = count++;
          if (number == failing || (persistent && number > failing)) fail();
        };
        const bool acknowledged = !error_of([&] { save_version(disk, kNew); });
        disk->before = disk->after = nullptr;
        if (count <= failing) break;

        std::mt19937 random(0);
        for (const int found : {version_on(disk), version_on(disk->after_power_cut(random))}) {
          CHECK(found == kNew || (found == before && !acknowledged));
        }
        if (!persistent && version_on(disk) == before) {
          CHECK(disk->file_count() == (before == kAbsent ? 0 : kFiles));
        }
      }
    }
  }
}

TEST(a_commit_whose_reply_is_lost_still_counts) {
  const Disk disk = disk_with(kOld);
  disk->after = [](const std::string& operation) {
    if (operation == "commit") fail();
  };
  save_version(disk, kNew);
  CHECK(version_on(disk) == kNew);
}

TEST(a_live_save_that_is_taken_for_dead_cannot_commit) {
  int fenced = 0;
  for (int moment = 0;; ++moment) {
    const Disk disk = disk_with(kOld);
    disk->claims_look_free = true;
    int count = 0;
    disk->before = [&](const std::string&) {
      if (count++ == moment) sweep(*disk, kPath, Sweep::kEverything, true);
    };
    const bool failed = error_of([&] { save_version(disk, kNew); }).has_value();
    disk->before = nullptr;
    if (count <= moment) break;
    fenced += failed ? 1 : 0;
    CHECK(version_on(disk) == (failed ? kOld : kNew));
    CHECK(disk->file_count() == kFiles);
  }
  CHECK(fenced > 0);
}

TEST(a_reader_that_is_overtaken_at_any_moment_gets_one_whole_checkpoint) {
  for (int moment = 0;; ++moment) {
    const Disk disk = disk_with(kOld);
    int count = 0;
    disk->before = [&](const std::string&) {
      if (count++ == moment) save_version(disk, kNew);
    };
    const int found = version_on(disk);
    if (count <= moment) break;
    CHECK(found == kOld || found == kNew);
  }
}

}  // namespace ckptstore
