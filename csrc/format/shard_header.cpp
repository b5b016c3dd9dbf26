#include "format/shard_header.h"

#include <cstring>

#include "format/json.h"
#include "util/sizes.h"

namespace ckptstore {
namespace {

constexpr std::string_view kReservedKey = "__metadata__";

// A key's own '#' is escaped in names, so these suffixes clash with no other tensor.
std::string entry_name(const Tensor& tensor, const Box& box) {
  if (box.extent == tensor.shape) {
    return tensor.name == kReservedKey ? tensor.name + "#tensor" : tensor.name;
  }
  std::string name = tensor.name + "#";
  for (size_t axis = 0; axis < box.start.size(); ++axis) {
    name += (axis == 0 ? "[" : ",") + std::to_string(box.start[axis]) + ":" +
            std::to_string(box.start[axis] + box.extent[axis]);
  }
  return name + "]";
}

}  // namespace

std::string encode_shard_header(const std::vector<ShardEntry>& entries) {
  const JsonBuilder json;
  uint64_t offset = 0;
  for (const auto& [tensor, piece] : entries) {
    auto* entry = json.put(json.root(), entry_name(*tensor, piece->box), json.object());
    const std::string_view code = safetensors_code(tensor->dtype);
    json.put(entry, "dtype", json.text(code.empty() ? "U8" : code));
    auto* shape = json.put(entry, "shape", json.array());
    for (const uint64_t length : piece->box.extent) json.append(shape, json.number(length));
    if (code.empty()) json.append(shape, json.number(tensor->dtype.item_size));
    auto* range = json.put(entry, "data_offsets", json.array());
    json.append(range, json.number(offset));
    offset += piece->size;
    json.append(range, json.number(offset));
  }

  std::string header = std::string(sizeof(uint64_t), '\0') + json.finish();
  header.resize(round_up(header.size(), kBlockSize), ' ');
  const uint64_t json_size = header.size() - sizeof(uint64_t);
  std::memcpy(header.data(), &json_size, sizeof json_size);
  return header;
}

uint64_t header_size_bound(const Tensor& tensor) {
  constexpr uint64_t kFixedPart = 128;
  constexpr uint64_t kPerAxis = 3 * uint64_t{18};  // two bounds in the name, one length
  constexpr uint64_t kPerNameByte = 6;             // as in \u001b
  return kFixedPart + kPerAxis * tensor.shape.size() + kPerNameByte * tensor.name.size();
}

}  // namespace ckptstore
