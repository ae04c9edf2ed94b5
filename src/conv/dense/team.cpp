#include "team.h"

#include <cassert>
#include <limits>
#include <stdexcept>

#include "base/dispatch.h"
#include "base/fork_safe_mutex.h"
#include "sweeper.h"

namespace mkldnn_bn::dense {
namespace {

// It is cut for as many of the threads as the scratch memory has room for.
Plan make_plan(const Call& call, Results makes, int threads) {
  for (int team = threads;;) {
    Plan plan{best_schedule(call.pass, call.grouping, makes, team), threads};
    for (const Sweep& sweep : plan.sweeps) {
      Scratch shared(nullptr), own(nullptr);
      const Sweeper measured(call, plan, sweep, shared, own);
      plan.own_floats = std::max(plan.own_floats, own.floats());
      plan.shared_floats = std::max(plan.shared_floats, shared.floats());
    }
    const int busy = fused::busy_threads(plan.own_floats, team);
    if (busy == team || team < threads) return plan;
    team = busy;
  }
}

// Adds the other chunks' parts of the weight's gradient to the first's.
void add_chunks(const Call& call, Worker worker) {
  const Index weights = call.pass.weight.size();
  const Kernels kernels = simd::select_kernels(Choice{});
  float largest = 0;
  const Range lines = worker.share(ceil_div(weights, kLineFloats));
  const Index end = std::min(lines.end * kLineFloats, weights);
  for (Index first = lines.begin * kLineFloats; first < end; first += kMaxTotals) {
    const Index count = std::min(kMaxTotals, end - first);
    auto* to = static_cast<float*>(call.grad_weight) + first;
    kernels.add_all({call.chunk_gradients + first, weights, call.grouping.chunks - 1}, to, count);
    largest = std::max(largest, kernels.spread(to, count).largest);
  }
  call.rounding->note_total(largest);
}

}  // namespace

std::shared_ptr<const Plan> Plans::of(const Call& call, Results makes, int threads) const {
  constexpr std::size_t kRemembered = 8;
  const std::scoped_lock lock(fork_safe_mutex<Plans>());
  for (const auto& plan : known_) {
    if (plan->pass == &call.pass && plan->grouping.groups == call.grouping.groups &&
        plan->makes.target == makes.target && plan->makes.gradient == makes.gradient &&
        plan->makes.source_sums == makes.source_sums && plan->threads == threads) {
      return plan;
    }
  }
  if (known_.size() == kRemembered) known_.erase(known_.begin());
  return known_.emplace_back(std::make_shared<const Plan>(make_plan(call, makes, threads)));
}

void run(fused::Io& io, const Call& call, const Plan& plan) {
  if (call.pass.lanes != io.kernels.width) throw std::logic_error("the stage is for other vectors");
  if (std::max(plan.own_floats, plan.shared_floats) > std::numeric_limits<Offset>::max())
    throw std::bad_alloc();
  const arena::Scratch shared = arena::scratch(plan.shared_floats * sizeof(float));
  const auto sweeper = [&](const Sweep& sweep, float* memory, auto use) {
    Scratch ours(static_cast<float*>(shared.get())), own(memory);
    Sweeper made(call, plan, sweep, ours, own);
    // The plan was measured with an earlier call, whose tensors may have lain otherwise.
    assert(ours.floats() <= plan.shared_floats && own.floats() <= plan.own_floats);
    use(made);
  };
  fused::Io::Phases phases;
  if (plan.shares_weights() && !plan.shares_source) {
    phases.before = [&](Worker worker, float* memory) {
      sweeper(plan.sweeps.back(), memory, [&](Sweeper& own) { own.share_weights(worker); });
    };
  }
  phases.work = [&](Worker worker, float* memory) {
    for (Index round = 0; round < plan.rounds; ++round) {
      if (round > 0) worker.barrier();
      if (plan.shares_source) {
        sweeper(plan.sweeps.back(), memory, [&](Sweeper& own) {
          own.share_source(worker, round);
          if (round == 0 && plan.shares_weights()) own.share_weights(worker);
        });
        worker.barrier();
      }
      for (const Sweep& sweep : plan.sweeps) {
        sweeper(sweep, memory, [&](Sweeper& own) {
          if (sweep.shares_products) {
            own.share_products(worker, round);
            worker.barrier();
          }
          own.run(worker, round);
        });
      }
    }
  };
  phases.barriers = plan.barriers();
  if (call.grad_weight && call.grouping.chunks > 1) {
    phases.afterwards = [&](Worker worker, float* /*scratch*/) { add_chunks(call, worker); };
  }
  io.run(plan.own_floats, phases);
}

Split split_of(Plan plan, const fused::Image& target) {
  plan.from_afar = 0;  // which is waiting, and not work
  const Pass& pass = *plan.pass;
  const int team = fused::busy_threads(plan.own_floats, plan.threads);
  Split shares(plan.threads);
  for (int index = 0; index < team; ++index) {
    const Worker worker{index, team};
    const auto add_writes = [&](const Task& task, Range patches) {
      const Range channels{task.strips.begin * pass.lanes, task.strips.end * pass.lanes};
      const auto add_write = [&](const Rectangle& r) {
        const fused::Origin at = r.origin;
        shares[index].writes.push_back(box_of(target, at.image, channels,
                                              {at.row, at.row + r.rows.end},
                                              {at.column, at.column + r.rows.width}));
      };
      for (Index i = patches.begin; i < patches.end; ++i) {
        const Patch p = pass.patch(i);
        for (Index plane = 0; plane < p.target[0].length(); ++plane)
          for_each_rectangle(p.target, p.image, plane, add_write);
      }
    };
    double cycles = plan.shares_weights() ? plan.weights_cycles(worker) : 0;
    for (Index round = 0; round < plan.rounds; ++round) {
      if (plan.shares_source) cycles += plan.source_cycles(worker, round);
      for (const Sweep& sweep : plan.sweeps) {
        cycles += plan.cycles(sweep, worker, round);
        sweep.for_each_task(worker, plan.units(sweep, round), [&](const Task& task) {
          if (sweep.makes.target) add_writes(task, plan.patches(sweep, task.units));
        });
      }
    }
    shares[index].has_shared_products = plan.sweeps.back().shares_products;
    shares[index].work = static_cast<Index>(cycles);
  }
  return shares;
}

}  // namespace mkldnn_bn::dense
