#include "engine/source.h"

#include <set>
#include <tuple>
#include <unordered_set>

#include "format/limits.h"
#include "util/error.h"

namespace ckptstore {
namespace {

[[noreturn]] void refuse(const Source& source, const std::string& cause) {
  throw Error(ErrorKind::kLimit, "cannot save '" + source.name.substr(0, 200) + "': " + cause);
}

void check_limits(const Source& source) {
  if (source.name.size() > kMaxNameSize)
    refuse(source, "its name is over 64 KiB; use shorter keys");
  if (source.dtype.name.size() > kMaxNameSize) {
    refuse(source, "its dtype's description is over 64 KiB; save the fields apart");
  }
  if (source.shape.size() > kMaxRank) refuse(source, "it has over 32 dimensions; reshape it");
  const Shape& whole = source.placement ? source.placement->whole : source.shape;
  if (!has_allowed_size(whole, source.dtype.item_size)) refuse(source, "it is over 64 PiB");
  if (source.placement && !fits_within({source.placement->start, source.shape}, whole)) {
    refuse(source, "this rank's piece lies outside it; check its offset and global shape");
  }
}

struct ByIdentity {
  bool operator()(const Source* a, const Source* b) const {
    const auto identity = [](const Source* source) {
      return std::tuple_cat(std::make_tuple(address_of(source->view.data), bool(source->fetch)),
                            std::tie(source->shape, source->view.strides, source->dtype.name));
    };
    return identity(a) < identity(b);
  }
};

}  // namespace

void prepare_sources(std::vector<Source>& sources) {
  std::unordered_set<std::string_view> names(sources.size());
  std::unordered_set<std::string_view> dtypes;
  std::set<const Source*, ByIdentity> stored;
  for (Source& source : sources) {
    check_limits(source);
    if (!source.placement && !names.insert(source.name).second)
      refuse(source, "two tensors have this name; rename one");
    dtypes.insert(source.dtype.name);
    if (dtypes.size() > kMaxDTypes) refuse(source, "the state has over 65,536 dtypes");
    if (source.placement || source.size() == 0) continue;  // empty ones share addresses by chance
    if (const auto [first, is_new] = stored.insert(&source); !is_new) {
      source.tied_to = *first - sources.data();
    }
  }
}

}  // namespace ckptstore
