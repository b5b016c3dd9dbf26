// Deleting files that no checkpoint needs.
//
// A save creates its staged manifest before any other file, and commits by moving that very file
// into place. So an attempt whose staged manifest is gone, and which the manifest does not name,
// can never be read again. Removing a staged manifest fences its attempt: if that save is alive
// after all, its commit fails. Clocks and locks only decide when to fence.
#pragma once

#include <string>

#include "storage/storage.h"

namespace ckptstore {

// How long a save from another host may write nothing before it is taken for dead.
constexpr double kGraceSeconds = 3600;

enum class Sweep {
  kDeadSaves,   // only what killed or failed saves left
  kEverything,  // also files of earlier checkpoints in the directory
};

// Touches only files with our names. Throws, having deleted no data, if the manifest is unreadable.
// With `durable`, the manifest that supersedes a file is on disk before that file goes.
void sweep(Storage& storage, const std::string& directory, Sweep scope, bool durable);

// For an attempt that will never commit: removes its files, or one rank's, as far as it can. It
// leaves the staged manifest, and the notes of failure that other ranks have yet to read.
void remove_attempt_files(Storage& storage, const std::string& directory,
                          const std::string& attempt, std::optional<uint64_t> rank = std::nullopt);

// Removes the manifest durably, then the data, then the directory if nothing else is in it.
// Stopping anywhere leaves the whole checkpoint or none, and a rerun finishes the job.
void remove_checkpoint(Storage& storage, const std::string& directory);

// Sweeps a directory, and removes it if nothing is left. It may be gone already.
void remove_leftovers(Storage& storage, const std::string& directory, Sweep scope);

double seconds_since_1970();

}  // namespace ckptstore
