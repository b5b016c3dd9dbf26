#pragma once

#include <string>
#include <vector>

#include "engine/source.h"
#include "format/table.h"

namespace ckptstore {

struct PlannedPiece {
  size_t tensor;        // its position among the sources, and in ShardPlan::tensors
  size_t piece;         // its position in that tensor
  uint64_t first_byte;  // where it starts in the source's packed bytes
};

struct PlannedShard {
  std::string header;
  std::vector<PlannedPiece> pieces;  // in file order
  uint64_t size = 0;
};

// Where every byte will go. Only the chunks' hashes remain to be filled in.
struct ShardPlan {
  uint64_t chunk_size = 0;
  std::vector<Tensor> tensors;
  std::vector<PlannedShard> shards;
};

// A shard holds at most `shard_size` bytes of data; a larger tensor is cut into pieces.
ShardPlan plan_shards(const std::vector<Source>& sources, uint64_t shard_size, uint64_t chunk_size);

}  // namespace ckptstore
