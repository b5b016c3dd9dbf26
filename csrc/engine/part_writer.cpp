#include "engine/part_writer.h"

#include "engine/shard_writer.h"
#include "format/file_names.h"

namespace ckptstore {

Part write_part(Storage& storage, const PartOwner& owner, const std::vector<Source>& sources,
                const WriteOptions& options, const Workers& workers) {
  ShardPlan plan = plan_shards(sources, options.shard_size, options.chunk_size);
  Part part;
  part.chunk_size = options.chunk_size;
  std::vector<std::string> paths;
  for (const PlannedShard& shard : plan.shards) {
    const std::string name = shard_name(owner.attempt, owner.rank, paths.size());
    paths.push_back(join_path(owner.directory, name));
    part.shards.push_back(
        {name, shard.size, shard.header.size(), to_hex(hash_bytes(shard.header))});
  }
  write_shards(storage, paths, sources, plan, options.durable, workers);
  part.tensors = std::move(plan.tensors);
  return part;
}

}  // namespace ckptstore
