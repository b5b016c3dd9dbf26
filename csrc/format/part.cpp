#include "format/part.h"

#include "format/file_names.h"
#include "util/error.h"

namespace ckptstore {

std::string encode_part(const Part& part, const std::string& attempt) {
  const std::string table = encode_table(part.tensors, part.chunk_size);
  Manifest manifest;
  manifest.attempt = attempt;
  manifest.tensor_count = part.tensors.size();
  manifest.index_name = index_name(attempt);
  manifest.index_size = table.size();
  manifest.sections.push_back(
      {std::string(kTableSection), 0, table.size(), to_hex(hash_bytes(table))});
  manifest.shards = part.shards;
  return encode_manifest(manifest).append("\n").append(table);
}

Part parse_part(std::string_view bytes, std::string_view attempt) {
  const size_t newline = bytes.find('\n');
  if (newline == std::string_view::npos) throw_corrupt("it is truncated");
  Manifest manifest = parse_manifest(bytes.substr(0, newline));
  if (manifest.attempt != attempt) throw_corrupt("it belongs to another save");
  const std::string_view table_bytes = bytes.substr(newline + 1);
  const Section* section = manifest.section(kTableSection);
  if (section == nullptr || section->xxh3 != to_hex(hash_bytes(table_bytes))) {
    throw_corrupt("its table does not match its checksum");
  }
  const Table table(table_bytes, manifest.shards, Coverage::kPartial);
  Part part;
  part.chunk_size = table.chunk_size();
  part.tensors = table.all();
  part.shards = std::move(manifest.shards);
  return part;
}

}  // namespace ckptstore
