#pragma once

#include <map>
#include <string>
#include <vector>

#include "format/part.h"

namespace ckptstore {

// From the name of a tensor that no rank wrote, to that of the stored one that it is tied to.
using Ties = std::map<std::string, std::string>;

// Joins the pieces of the tensors that have one name. Throws kLimit if the parts disagree.
Part merge_parts(std::vector<Part> parts, const Ties& ties = {});

// Throws kLimit unless each tensor's pieces cover it exactly once.
void check_coverage(const Part& part);

}  // namespace ckptstore
