#pragma once

#include <map>
#include <optional>
#include <string>

#include "engine/source.h"
#include "format/manifest.h"
#include "storage/storage.h"
#include "util/parallel.h"

namespace ckptstore {

struct SaveOptions {
  // Sections of the index that the core stores without reading them, such as the tree.
  std::map<std::string, std::string> sections;
  std::optional<uint64_t> step;
  Metrics metrics;
  std::optional<Ranking> ranking;
  bool overwrite = true;
  bool durable = true;
  uint64_t shard_size = uint64_t{4} << 30U;
};

// Writes and commits a checkpoint from prepared sources. Whatever happens, a crash included, the
// directory holds the previous checkpoint or this one, whole.
Manifest save(Storage& storage, const std::string& directory, const std::vector<Source>& sources,
              const SaveOptions& options, const Workers& workers);

}  // namespace ckptstore
