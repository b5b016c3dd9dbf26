// Every byte that the core reads or writes passes through this interface.
// Paths are absolute, or URLs. Failures are Errors: kNotFound, kExists, kCorrupt or kStorage. All
// calls are thread-safe, except that WritableFile::finish runs alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "util/sizes.h"

namespace ckptstore {

class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  virtual uint64_t size() const = 0;
  // Reads the whole range, or throws; a file that ends early is kCorrupt.
  virtual void read(uint64_t offset, uint64_t size, std::byte* to) const = 0;

  // Whether the range is best fetched by one read_bulk, rather than by small reads from a cache.
  virtual bool prefers_bulk(uint64_t /*offset*/, uint64_t /*size*/) const { return false; }
  // As read, but `to` and `offset` are equal modulo kBlockSize. It goes past any cache.
  virtual void read_bulk(uint64_t offset, uint64_t size, std::byte* to) const {
    read(offset, size, to);
  }
  // The size up to which one read_bulk is cheaper than several.
  virtual uint64_t longest_read() const { return kRequestPayload; }
};

// Dropping one that is not finished closes it, and leaves whatever was written.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  virtual void write(uint64_t offset, uint64_t size, const std::byte* from) = 0;
  // Closes the file, first making its contents durable if it was created so. A failure is final:
  // the system may have dropped the data, and a second sync could falsely succeed.
  virtual void finish() = 0;
};

struct CreateOptions {
  bool durable = true;
  // The file's final size, if the caller promises bulk writes: offsets and, for a file of
  // kDirectThreshold or more, addresses are multiples of kBlockSize, and memory is readable up to
  // the next multiple after each write's end.
  std::optional<uint64_t> bulk_size;
  // Then `bulk_size` is only an upper bound, and the file ends where its furthest write does.
  bool may_end_early = false;
};

// Held while a save is running. The system releases it when the process dies.
class Claim {
 public:
  virtual ~Claim() = default;
};

struct FileStatus {
  bool is_directory = false;
  double modified = 0;  // seconds since 1970
};

class Storage {
 public:
  virtual ~Storage() = default;

  virtual std::unique_ptr<ReadableFile> open(const std::string& path) = 0;
  // Never opens an existing file. In a bucket, kExists may come only with a write or with finish,
  // and only a staged manifest is sure to be visible before then.
  virtual std::unique_ptr<WritableFile> create(const std::string& path,
                                               const CreateOptions& options) = 0;
  virtual std::optional<FileStatus> status(const std::string& path) = 0;
  virtual std::vector<std::string> list(const std::string& directory) = 0;
  // Succeeds if the file is already gone.
  virtual void remove(const std::string& path) = 0;

  // Both move a file atomically within one directory; publish throws kExists if `to` exists.
  virtual void publish(const std::string& from, const std::string& to) = 0;
  virtual void replace(const std::string& from, const std::string& to) = 0;
  // Removes `from` so that, on return, no move of it to `to` can still take effect, not even one
  // that is under way.
  virtual void withdraw(const std::string& from, const std::string& /*to*/) { remove(from); }
  // Gives a finished file a second name without sending its bytes again. False if that cannot be
  // done here. On return the contents are durable; the name is once its directory is synced.
  virtual bool duplicate(const std::string& /*from*/, const std::string& /*to*/) { return false; }

  // False if it was there already.
  virtual bool make_directory(const std::string& path) = 0;
  virtual void remove_directory_if_empty(const std::string& path) = 0;
  virtual void sync_directory(const std::string& path) = 0;

  // Claims only hasten the clean-up of dead saves; safety never rests on them.
  virtual std::string host_name() = 0;
  virtual std::unique_ptr<Claim> claim(const std::string& path) = 0;
  // True only if no process on this host claims the file.
  virtual bool is_unclaimed(const std::string& path) = 0;
};

std::shared_ptr<Storage> posix_storage();

}  // namespace ckptstore
