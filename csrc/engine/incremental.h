// An incremental save gives a second name to each shard of an earlier checkpoint, its base, in
// which nothing has changed. The other pieces go to new shards, the changed apart from the
// unchanged, so that the next save finds more to reuse. Any trouble with the base only means that
// more is written.
#pragma once

#include "engine/part_writer.h"
#include "engine/shard_plan.h"

namespace ckptstore {

struct Reuse {
  std::vector<Shard> shards;   // pieces number these after the plan's own
  uint64_t numbers_taken = 0;  // in the names of this rank's shards
};

// Fills an empty plan with what remains to be written, having linked the rest into the directory.
Reuse plan_incrementally(Storage& storage, const PartOwner& owner,
                         const std::optional<std::string>& base_directory,
                         const std::vector<Source>& sources, ShardPlan& plan,
                         const Workers& workers);

}  // namespace ckptstore
