#include "format/dtype.h"

#include <array>
#include <utility>

namespace ckptstore {

std::string_view safetensors_code(const DType& dtype) {
  // Only what safetensors 0.4.1 knows, so that old installations open our shards too.
  static constexpr std::array<std::pair<std::string_view, std::string_view>, 15> kCodes{{
      {"float32", "F32"},
      {"bfloat16", "BF16"},
      {"float16", "F16"},
      {"float64", "F64"},
      {"float8_e4m3fn", "F8_E4M3"},
      {"float8_e5m2", "F8_E5M2"},
      {"bool", "BOOL"},
      {"int8", "I8"},
      {"int16", "I16"},
      {"int32", "I32"},
      {"int64", "I64"},
      {"uint8", "U8"},
      {"uint16", "U16"},
      {"uint32", "U32"},
      {"uint64", "U64"},
  }};
  for (const auto& [name, code] : kCodes) {
    if (name == dtype.name) return code;
  }
  return {};
}

}  // namespace ckptstore
