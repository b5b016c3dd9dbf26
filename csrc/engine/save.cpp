#include "engine/save.h"

#include "engine/attempt.h"
#include "engine/cleanup.h"
#include "engine/shard_writer.h"
#include "format/file_names.h"
#include "format/limits.h"
#include "util/error.h"

namespace ckptstore {
namespace {

void add_section(WritableFile& index, std::string_view name, const std::string& bytes,
                 Manifest& manifest) {
  if (bytes.size() > kMaxSectionSize) {
    throw Error(ErrorKind::kLimit, "the index's " + std::string(name) +
                                       " would exceed 2 GiB; keep bulky values in arrays or bytes");
  }
  index.write(manifest.index_size, bytes.size(), reinterpret_cast<const std::byte*>(bytes.data()));
  manifest.sections.push_back(
      {std::string(name), manifest.index_size, bytes.size(), to_hex(hash_bytes(bytes))});
  manifest.index_size += bytes.size();
}

}  // namespace

Manifest save(Storage& storage, const std::string& directory, const std::vector<Source>& sources,
              const SaveOptions& options, const Workers& workers) {
  ShardPlan plan = plan_shards(sources, options.shard_size);
  Attempt attempt(storage, directory, options.overwrite, options.durable);

  Manifest manifest;
  manifest.attempt = attempt.id();
  manifest.step = options.step;
  manifest.metrics = options.metrics;
  manifest.ranking = options.ranking;
  manifest.tensor_count = sources.size();
  std::vector<std::string> paths;
  for (const PlannedShard& shard : plan.shards) {
    const std::string name = shard_name(attempt.id(), 0, paths.size());
    paths.push_back(attempt.add_file(name));
    manifest.shards.push_back(
        {name, shard.size, shard.header.size(), to_hex(hash_bytes(shard.header))});
  }
  write_shards(storage, paths, sources, plan, options.durable, workers);

  manifest.index_name = index_name(attempt.id());
  const auto index =
      storage.create(attempt.add_file(manifest.index_name), {options.durable, std::nullopt});
  add_section(*index, kTableSection, encode_table(plan.tensors, kChunkSize), manifest);
  for (const auto& [name, bytes] : options.sections) add_section(*index, name, bytes, manifest);
  index->finish();

  manifest.time = seconds_since_1970();
  attempt.commit(encode_manifest(manifest));
  return manifest;
}

}  // namespace ckptstore
