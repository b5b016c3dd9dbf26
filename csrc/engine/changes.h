#pragma once

#include <vector>

#include "engine/shard_plan.h"
#include "util/parallel.h"

namespace ckptstore {

// For each of the plan's pieces: the stored piece with the same name, dtype, shape, box and chunk
// hashes, or null. None is given twice. `stored` is in order of name, and has the plan's chunk
// size.
std::vector<const Piece*> find_unchanged(const std::vector<Tensor>& stored,
                                         const std::vector<Source>& sources, const ShardPlan& plan,
                                         const std::vector<PlannedPiece>& pieces,
                                         const Workers& workers);

}  // namespace ckptstore
