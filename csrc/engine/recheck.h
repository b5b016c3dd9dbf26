// A shard that is reused is never written again, so damage to it would be handed on for good. Each
// save that reuses one first reads its next stretch back from the device.
#pragma once

#include <vector>

#include "engine/checkpoint.h"
#include "util/sizes.h"

namespace ckptstore {

// A shard is read whole in the course of this many saves.
constexpr uint64_t kRecheckInterval = 32;
constexpr uint64_t kLeastStretch = 4 * kMiB;

// Whether the save that lists this shard neither wrote it nor read all of it.
bool is_taken_on_trust(const Shard& shard);

// Returns where the next recheck begins. `pieces` are all those of the shard. Throws kCorrupt.
uint64_t recheck(const Checkpoint& checkpoint, uint64_t shard,
                 const std::vector<const Piece*>& pieces, Buffer& buffer);

}  // namespace ckptstore
