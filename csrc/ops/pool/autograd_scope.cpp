// Opens and closes scopes, follows them into their backward passes, and counts steps. This is rule
// 1 of NOTE [The pool] in allocator.h.
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>

#include "common/backend.h"
#include "ops/pool/allocator.h"
#include "ops/pool/heap.h"
#include "ops/pool/scope.h"
#include "ops/torch_private.h"

namespace dnnl_norm::pool {
namespace {

// Who opens a scope, and how far the heap's clock advances if that ends a step.
struct Caller {
  uintptr_t id;
  uint64_t ticks;
};

// Idle memory is kept for 32 steps. A model may run one layer many times in a call, so a step that
// a lone layer ends counts for less.
constexpr uint64_t kTicksOfStep = Heap::kIdleTicks / 32, kTicksOfLayer = 1;
constexpr Caller kAnyBlock{1, kTicksOfStep}, kAnyBackward{2, kTicksOfStep};

// A step may be one call of a model, or hundreds of calls of its parts, with a backward pass or
// without. It ends when any of those callers comes again. A race between threads only miscounts.
class Steps {
 public:
  void note(Caller caller, Heap& heap) {
    constexpr uint64_t kScramble = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
    const uint64_t hash = caller.id * kScramble;
    std::atomic<uint64_t>& visit = visits_[hash >> (64 - kSlotBits)];
    if (caller.id == first_.load(kRelaxed) || visit.load(kRelaxed) == hash + step_.load(kRelaxed)) {
      heap.end_step(caller.ticks);
      forget_callers();
    }
    if (first_.load(kRelaxed) == kNobody) first_.store(caller.id, kRelaxed);
    visit.store(hash + step_.load(kRelaxed), kRelaxed);
  }

  void forget_callers() {
    first_.store(kNobody, kRelaxed);
    step_.fetch_add(1, kRelaxed);
  }

 private:
  static constexpr uintptr_t kNobody = 0;
  static constexpr int kSlotBits = 10;
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  std::atomic<uint64_t> step_{0};
  // Each slot has the hash of its last caller, plus the step in which that came. Callers may push
  // one another out, so the step's first, who nearly always begins the next too, has its own place.
  std::array<std::atomic<uint64_t>, 1 << kSlotBits> visits_{};
  std::atomic<uintptr_t> first_{kNobody};
} steps;

// The backward pass owns this, through a callback. So it dies with the pass, even one that fails.
struct ServedPass {
  explicit ServedPass(Heap& heap) : heap(heap) {}
  ~ServedPass() { heap.trim(); }
  Heap& heap;
};

constexpr int kNoPass = -1;

struct Thread {
  int depth = 0;                 // How many scopes are open.
  int depth_of_call = 0;         // That of the outermost scope that is not a block, or 0.
  int unrelated_pass = kNoPass;  // The last pass that turned out to belong to no scope.
  // Autograd numbers the nodes that a thread makes. These are of the last scope that made any.
  uint64_t first_node = 0, end_node = 0, node_at_entry = 0;
  // Checkpointing nests passes in one another. They all count as the outermost.
  std::weak_ptr<ServedPass> served_pass;

  bool is_in_scope() const {
    return depth > 0 || (torch_private::backward_pass_id() != kNoPass && !served_pass.expired());
  }

  void serve_current_pass(Heap& heap) {
    if (!served_pass.expired()) return;
    const auto pass = std::make_shared<ServedPass>(heap);
    torch::autograd::Engine::get_default_engine().queue_callback([pass] {});
    served_pass = pass;
    steps.note(kAnyBackward, heap);
  }

  void enter(Caller caller) {
    ++depth;
    Heap* const heap = depth_of_call ? nullptr : install();
    if (!heap) return;
    // A block may hold a whole loop, so the calls inside it still count steps.
    if (caller.id != kAnyBlock.id) depth_of_call = depth;
    if (torch_private::backward_pass_id() != kNoPass) {
      serve_current_pass(*heap);
    } else {
      steps.note(caller, *heap);
    }
  }

  void leave() {
    if (depth == 0) return;  // Another thread opened this scope.
    if (depth == depth_of_call) depth_of_call = 0;
    --depth;
    if (Heap* const heap = is_in_scope() ? nullptr : installed_heap()) heap->trim();
  }

  // A pass begins with the loss and the model's head, whose gradients may be the largest. Waiting
  // for the first kernel of ours would miss those, so the pass is recognized by its nodes.
  bool pass_has_nodes_of_last_scope() const {
    const auto* nodes = torch_private::backward_nodes();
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

bool is_in_scope() { return this_thread.is_in_scope(); }

bool is_serving() {
  Thread& thread = this_thread;
  if (thread.is_in_scope()) return true;
  const int pass = torch_private::backward_pass_id();
  if (pass == kNoPass || pass == thread.unrelated_pass) return false;
  if (!thread.pass_has_nodes_of_last_scope()) {
    thread.unrelated_pass = pass;
    return false;
  }
  thread.serve_current_pass(*installed_heap());
  return true;
}

void leave_all_scopes() { this_thread = {}; }

OperatorScope::OperatorScope(uintptr_t caller) { this_thread.enter({caller, kTicksOfLayer}); }
OperatorScope::~OperatorScope() { this_thread.leave(); }

}  // namespace dnnl_norm::pool

// `model` is any address that stands for the module that is called, or null for a block.
DN_EXPORT void dnnl_norm_pool_enter(const void* model) {
  using namespace dnnl_norm::pool;
  Thread& thread = this_thread;
  if (thread.depth == 0) thread.node_at_entry = at::sequence_number::peek();
  thread.enter(model ? Caller{reinterpret_cast<uintptr_t>(model), kTicksOfStep} : kAnyBlock);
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

DN_EXPORT void dnnl_norm_pool_release() {
  using namespace dnnl_norm::pool;
  if (Heap* const heap = installed_heap()) heap->release();
  steps.forget_callers();  // New modules may get the addresses of those that were freed.
}

DN_EXPORT bool dnnl_norm_pool_is_serving() { return dnnl_norm::pool::is_serving(); }

DN_EXPORT bool dnnl_norm_pool_is_in_call() { return dnnl_norm::pool::this_thread.depth_of_call; }
