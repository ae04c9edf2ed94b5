// The kernel that `enable` puts under one of torch's ops. It looks each call up by its shapes,
// strides, dtypes and options, and runs that route or passes the call on. Only for a call unlike
// every earlier one does it need Python.
#pragma once

#include <optional>
#include <unordered_map>

#include "route.h"

namespace mkldnn_bn::overrides {

// Which convolutions may be computed through Winograd's transforms.
enum class Transforms : std::uint8_t { none, all, by_weight };
inline std::atomic<Transforms> transforms{Transforms::all};

// While one of these is positive, each call is reported.
inline std::atomic<int> watchers_everywhere{0};
inline thread_local int watchers_of_thread = 0;
// A gate that does not serve is silent, unless this is set.
inline thread_local bool idle_gates_report = false;

class Gate : public libtorch::Kernel {
 public:
  // `signature` has a letter for each of the op's arguments: T for a tensor, W for a convolution's
  // weight, L for a list of integers, B for a list of flags, i for an integer, b for a flag, d for
  // a number, x for a number on which the route does not depend, and g for a generator.
  explicit Gate(std::string signature);

  bool call(libtorch::Stack& stack) final;
  void forget_routes();

  const std::string signature;
  std::atomic<bool> serving{false};

 protected:
  // These ask Python. The first two give nothing if it cannot be reached from this thread.
  // A null route passes the call on.
  virtual std::optional<SharedRoute> plan(const Value* arguments) = 0;
  virtual std::optional<bool> may_transform(const libtorch::Tensor& weight) = 0;
  // `outcome` is null for a call that is passed on.
  virtual void report(const Value* arguments, const Outcome* outcome) = 0;

 private:
  // Nothing for a call that no route could take.
  std::optional<std::string> key_of(const Value* arguments);
  SharedRoute route_for(const Value* arguments);

  std::unordered_map<std::string, SharedRoute> routes_;
};

}  // namespace mkldnn_bn::overrides
