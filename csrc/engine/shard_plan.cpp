#include "engine/shard_plan.h"

#include <algorithm>

#include "format/limits.h"
#include "format/shard_header.h"
#include "util/error.h"

namespace ckptstore {
namespace {

void check_shard_count(uint64_t count) {
  if (count > kMaxShards) {
    throw Error(ErrorKind::kLimit, "the state would need over 200,000 shards; raise shard_size");
  }
}

Tensor cut_into_pieces(const Source& source, uint64_t shard_size, uint64_t chunk_size) {
  const auto& placement = source.placement;
  Tensor tensor{
      source.name, source.dtype, placement ? placement->whole : source.shape, {}, source.tied_to};
  if (source.tied_to) return tensor;
  check_shard_count(source.size() / shard_size);
  const uint64_t item_size = source.dtype.item_size;
  const uint64_t max_elements = item_size == 0 ? kMaxTensorSize : shard_size / item_size;
  for (Box& box : split(source.shape, std::max<uint64_t>(max_elements, 1))) {
    const uint64_t size = element_count(box.extent) * item_size;
    for (size_t axis = 0; placement && axis < box.start.size(); ++axis) {
      box.start[axis] += placement->start[axis];
    }
    tensor.pieces.push_back(
        {std::move(box), 0, 0, size, std::vector<Digest>(divide_up(size, chunk_size))});
  }
  return tensor;
}

// Safetensors allows no padding between tensors, so order is the only way to keep them aligned:
// those whose size is a multiple of 64 go first, then of 32, and so on.
void lay_out(PlannedShard& shard, std::vector<Tensor>& tensors) {
  const auto piece_of = [&](const PlannedPiece& at) -> Piece& {
    return tensors[at.tensor].pieces[at.piece];
  };
  const auto alignment = [&](const PlannedPiece& at) {
    return __builtin_ctzll(piece_of(at).size | kTensorAlignment);
  };
  std::stable_sort(shard.pieces.begin(), shard.pieces.end(),
                   [&](const auto& a, const auto& b) { return alignment(a) > alignment(b); });

  std::vector<ShardEntry> entries;
  entries.reserve(shard.pieces.size());
  for (const PlannedPiece& at : shard.pieces)
    entries.push_back({&tensors[at.tensor], &piece_of(at)});
  shard.header = encode_shard_header(entries);
  shard.size = shard.header.size();
  for (const PlannedPiece& at : shard.pieces) {
    piece_of(at).offset = shard.size;
    shard.size += piece_of(at).size;
  }
}

}  // namespace

ShardPlan plan_shards(const std::vector<Source>& sources, uint64_t shard_size,
                      uint64_t chunk_size) {
  ShardPlan plan;
  plan.chunk_size = chunk_size;
  plan.tensors.reserve(sources.size());
  uint64_t data_size = 0;
  uint64_t header_size = 0;
  for (const Source& source : sources) {
    Tensor& tensor = plan.tensors.emplace_back(cut_into_pieces(source, shard_size, chunk_size));
    uint64_t first_byte = 0;
    for (size_t number = 0; number < tensor.pieces.size(); ++number) {
      Piece& piece = tensor.pieces[number];
      data_size += piece.size;
      header_size += header_size_bound(tensor);
      if (plan.shards.empty() || data_size > shard_size || header_size > kMaxShardHeaderSize) {
        plan.shards.emplace_back();
        check_shard_count(plan.shards.size());
        data_size = piece.size;
        header_size = header_size_bound(tensor) + kBlockSize;
      }
      piece.shard = plan.shards.size() - 1;
      plan.shards.back().pieces.push_back({plan.tensors.size() - 1, number, first_byte});
      first_byte += piece.size;
    }
  }
  for (PlannedShard& shard : plan.shards) lay_out(shard, plan.tensors);
  return plan;
}

}  // namespace ckptstore
