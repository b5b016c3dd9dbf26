// A shard is one stream of bytes, cut into requests at chunk boundaries. A worker copies its
// request into a bounce buffer and hashes the copy, so a checksum always describes the bytes that
// were written, even if another thread is changing the tensor.
//
// Writes must cover whole blocks, and chunk boundaries fall anywhere. So each request hands its
// last, partial block to the next one, which writes it.
#include "engine/shard_writer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>

#include "util/buffer.h"
#include "util/sizes.h"

namespace ckptstore {
namespace {

constexpr size_t kUsualWriters = 4;

struct Segment {
  const PlannedPiece* piece;  // null for a part of the header
  uint64_t first;
  uint64_t size;
};

using Carry = std::vector<std::byte>;

struct Request {
  size_t shard = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
  std::vector<Segment> segments;
  std::promise<Carry> carry_out;
  std::future<Carry> carry_in;  // not valid for a shard's first request
};

struct OpenShard {
  std::unique_ptr<WritableFile> file;
  std::atomic<size_t> requests_left{0};
};

class ShardWriter {
 public:
  ShardWriter(Storage& storage, const std::vector<std::string>& paths,
              const std::vector<Source>& sources, ShardPlan& plan, bool durable)
      : storage_(storage),
        paths_(paths),
        sources_(sources),
        plan_(plan),
        durable_(durable),
        shards_(plan.shards.size()) {
    for (size_t shard = 0; shard < shards_.size(); ++shard) {
      start_request(shard, 0);
      add_segments(nullptr, plan.shards[shard].header.size());
      for (const PlannedPiece& at : plan.shards[shard].pieces) add_segments(&at, piece_of(at).size);
    }
  }

  void run(const Workers& workers) {
    uint64_t total = 0;
    for (const PlannedShard& shard : plan_.shards) total += shard.size;
    std::vector<Buffer> buffers(workers.threads);
    run_jobs(requests_.size(), total, workers, [&](size_t job, size_t worker) {
      write(requests_[job], buffers[worker], std::min(total + 2 * kBlockSize, kRequestSize));
      return requests_[job].size;
    });
  }

 private:
  Piece& piece_of(const PlannedPiece& at) { return plan_.tensors[at.tensor].pieces[at.piece]; }

  void start_request(size_t shard, uint64_t offset) {
    Request request;
    request.shard = shard;
    request.offset = offset;
    if (offset > 0) request.carry_in = requests_.back().carry_out.get_future();
    requests_.push_back(std::move(request));
    ++shards_[shard].requests_left;
  }

  void add_segments(const PlannedPiece* piece, uint64_t size) {
    for (uint64_t first = 0; first < size;) {
      Request& request = requests_.back();
      const uint64_t room = kRequestPayload - request.size;
      const uint64_t taken =
          size - first <= room ? size - first : round_down(room, plan_.chunk_size);
      if (taken == 0) {
        start_request(request.shard, request.offset + request.size);
        continue;
      }
      request.segments.push_back({piece, first, taken});
      request.size += taken;
      first += taken;
    }
  }

  void copy_and_hash(const Segment& segment, std::byte* to) {
    const Source& source = sources_[segment.piece->tensor];
    const Layout layout = source.layout();
    const uint64_t first = segment.piece->first_byte + segment.first;
    const bool by_chunk = !source.fetch && layout.contiguous();
    if (source.fetch) {
      source.fetch(first, segment.size, to);
    } else if (!by_chunk) {
      layout.gather(source.view.data, 0, first, segment.size, to);
    }
    for (uint64_t done = 0; done < segment.size; done += plan_.chunk_size) {
      const uint64_t size = std::min(plan_.chunk_size, segment.size - done);
      if (by_chunk) std::memcpy(to + done, source.view.data + first + done, size);
      piece_of(*segment.piece).chunks[(segment.first + done) / plan_.chunk_size] =
          hash_bytes(to + done, size);
    }
  }

  void fill(const Request& request, std::byte* to) {
    for (const Segment& segment : request.segments) {
      if (segment.piece != nullptr) {
        copy_and_hash(segment, to);
      } else {
        std::memcpy(to, plan_.shards[request.shard].header.data() + segment.first, segment.size);
      }
      to += segment.size;
    }
  }

  void write(Request& request, Buffer& buffer, uint64_t buffer_size) {
    OpenShard& shard = shards_[request.shard];
    const uint64_t shard_size = plan_.shards[request.shard].size;
    const uint64_t start = round_down(request.offset, kBlockSize);
    const uint64_t filled = request.offset + request.size - start;
    const uint64_t ready = start + filled == shard_size ? filled : round_down(filled, kBlockSize);
    try {
      if (buffer.data() == nullptr) buffer = Buffer(buffer_size);
      fill(request, buffer.data() + (request.offset - start));
      if (request.carry_in.valid()) {
        const Carry carry = request.carry_in.get();
        std::copy(carry.begin(), carry.end(), buffer.data());
      } else {
        shard.file = storage_.create(paths_[request.shard], {durable_, shard_size});
      }
      request.carry_out.set_value(Carry(buffer.data() + ready, buffer.data() + filled));
    } catch (...) {
      request.carry_out.set_exception(std::current_exception());
      throw;
    }
    shard.file->write(start, ready, buffer.data());
    if (--shard.requests_left == 0) shard.file->finish();
  }

  Storage& storage_;
  const std::vector<std::string>& paths_;
  const std::vector<Source>& sources_;
  ShardPlan& plan_;
  bool durable_;
  std::vector<OpenShard> shards_;
  std::vector<Request> requests_;
};

}  // namespace

void write_shards(Storage& storage, const std::vector<std::string>& paths,
                  const std::vector<Source>& sources, ShardPlan& plan, bool durable,
                  const Workers& workers) {
  ShardWriter(storage, paths, sources, plan, durable).run(workers.or_threads(kUsualWriters));
}

}  // namespace ckptstore
