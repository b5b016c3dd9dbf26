#pragma once

#include "storage/storage.h"

namespace ckptstore {

std::unique_ptr<ReadableFile> open_posix_file(const std::string& path);
std::unique_ptr<WritableFile> create_posix_file(const std::string& path,
                                                const CreateOptions& options);

}  // namespace ckptstore
