// Follows scopes into their backward passes, which takes autograd's headers.
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>

#include "common/backend.h"
#include "ops/pool/allocator.h"
#include "ops/pool/scope.h"

namespace dnnl_norm::pool {
namespace {

// A step may be one call of a model, or hundreds of calls of its parts. It ends when its first
// caller comes again, when backward begins, or after kMostCalls. A race only miscounts a step.
class Steps {
 public:
  static constexpr uintptr_t kNobody = 0;

  void note_call(uintptr_t caller) {
    int calls = calls_.load(kRelaxed);
    if (calls >= kMostCalls || (calls && caller != kNobody && caller == first_.load(kRelaxed))) {
      end_step();
      calls = 0;
    }
    if (calls == 0) first_.store(caller, kRelaxed);
    calls_.store(calls + 1, kRelaxed);
  }

  // Checkpointing nests many passes in one, with no call between them.
  void note_backward() {
    if (calls_.exchange(0, kRelaxed)) end_step();
  }

 private:
  static constexpr int kMostCalls = 16;
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  std::atomic<uintptr_t> first_{kNobody};
  std::atomic<int> calls_{0};
} steps;

constexpr int kNoPass = -1;
constexpr uintptr_t kBlock = 1;  // The caller that stands for any recompute block.

struct Thread {
  int depth = 0;
  int depth_of_call = 0;  // Of the outermost scope that is not a block, or 0.
  // Autograd numbers each thread's nodes. These are of the last scope that made any.
  uint64_t first_node = 0, end_node = 0, node_at_entry = 0;
  // A pass is known by its id, which an exception cannot leave stale. One may be nested in another.
  int pass = kNoPass, previous_pass = kNoPass, foreign_pass = kNoPass;

  void serve_pass(int id) {
    if (id == pass) return;
    previous_pass = std::exchange(pass, id);
    steps.note_backward();
  }

  void enter(uintptr_t caller) {
    ++depth;
    if (depth_of_call || !install()) return;
    if (caller != kBlock) depth_of_call = depth;
    const int id = torch::autograd::get_current_graph_task_id();
    if (id == kNoPass) return steps.note_call(caller);
    serve_pass(id);
  }

  void leave() {
    if (depth == depth_of_call) depth_of_call = 0;
    if (depth > 0) --depth;
  }

  // The loss and the head run before any kernel of ours, and their gradients may be the largest.
  bool pass_has_nodes_of_last_scope() const {
    const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
    if (!nodes || first_node == end_node) return false;
    const uint64_t thread_id = at::RecordFunction::currentThreadId();
    return std::any_of(nodes->begin(), nodes->end(), [&](const torch::autograd::Node* node) {
      return node->sequence_nr() >= first_node && node->sequence_nr() < end_node &&
             node->thread_id() == thread_id;
    });
  }
};

thread_local Thread this_thread;

}  // namespace

bool is_serving() {
  Thread& thread = this_thread;
  if (thread.depth > 0) return true;
  const int id = torch::autograd::get_current_graph_task_id();
  if (id == kNoPass) return false;
  if (id == thread.pass || id == thread.previous_pass) return true;
  if (id != thread.foreign_pass && thread.pass_has_nodes_of_last_scope()) {
    thread.serve_pass(id);
    return true;
  }
  thread.foreign_pass = id;
  return false;
}

void leave_all_scopes() { this_thread = {}; }

OperatorScope::OperatorScope() { this_thread.enter(Steps::kNobody); }
OperatorScope::~OperatorScope() { this_thread.leave(); }

}  // namespace dnnl_norm::pool

// `model` is any address that stands for the module that is called, or null for a block.
DN_EXPORT void dnnl_norm_pool_enter(const void* model) {
  using namespace dnnl_norm::pool;
  Thread& thread = this_thread;
  if (thread.depth == 0) thread.node_at_entry = at::sequence_number::peek();
  thread.enter(model ? reinterpret_cast<uintptr_t>(model) : kBlock);
}

// Takes the three arguments of __exit__.
DN_EXPORT void dnnl_norm_pool_leave(const void*, const void*, const void*) {
  auto& thread = dnnl_norm::pool::this_thread;
  if (thread.depth == 1 && at::sequence_number::peek() != thread.node_at_entry) {
    thread.first_node = thread.node_at_entry;
    thread.end_node = at::sequence_number::peek();
  }
  thread.leave();
}
