// What each thread of a team would do in a call, for tests of servers that they do not run on.
#pragma once

#include <array>
#include <vector>

#include "norm/problem.h"

namespace mkldnn_bn {

// Some elements of a tensor, as `torch.as_strided` takes them.
struct Box {
  std::array<Index, 3> size;
  std::array<Index, 3> stride;
  Index offset;
};

struct Share {
  Index work = 0;                    // in any unit
  std::vector<Box> writes;           // of the result, which in backward is the input's gradient
  bool has_shared_products = false;  // other threads take some of its products to the result
};

// A share for each thread that is woken.
using Split = std::vector<Share>;

}  // namespace mkldnn_bn
