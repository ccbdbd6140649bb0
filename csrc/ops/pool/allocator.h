// NOTE [The pool]
//
// malloc serves large tensors badly. It gives most of them fresh pages, which fault in again on
// every step, and it leaves holes between the others that keep the process large. The pool stands
// in for torch's CPU allocator and reuses such memory, but never makes the process larger than its
// tensors have needed at once. It has five rules.
//
// 1. A *scope* is a call of a converted model or of one of our operators, or a `recompute` block,
//    together with its backward pass. Inside one, the pool serves every large tensor of that
//    thread. A *step* is one round of the program's loop: it ends when a caller comes again.
//    (autograd_scope.cpp)
// 2. Memory is mapped in *segments* of 2 MiB. A segment that no tensor lies on is *idle*. When a
//    tensor needs a segment that is not mapped, the pages of an idle one are moved there, so the
//    heap grows only if none is idle. (heap.cpp)
// 3. A segment that two steps have needed is *recurring*. Only those stay idle between scopes. The
//    others go back to the system as the scope ends, or as their last tensor is freed.
// 4. A recurring segment goes back when 32 steps have not used it. All idle memory goes back when a
//    model is freed (_core/pool.py), and when the program has moved on to other work.
// 5. While any segment is idle, large tensors from outside a scope come from the pool too. So they
//    use that memory up before the process grows. (allocator.cpp)
//
// Take a training loop whose tensors need 100 MiB:
//
//     for x in batches:
//         model(x).sum().backward()  # Step 1 maps 100 MiB, and returns them as backward ends.
//                                    # Step 2 maps them again, so they recur, and stay.
//                                    # Step 3 and all later ones fault in nothing.
//         optimizer.step()           # Its temporary tensors borrow the idle segments.
//     torch.ones(2**26)              # It takes the 100 idle MiB, and only 156 fresh ones.
//     del model                      # The 100 MiB go back.
#pragma once

namespace dnnl_norm::pool {

class Heap;

// Puts the pool in the place of torch's CPU allocator, on the first call. Returns its heap, or null
// if the pool is turned off or the program had installed an allocator of its own.
Heap* install();
// Null also before the first call of install().
Heap* installed_heap();

bool holds(const void* data);
bool wants_huge_pages();

}  // namespace dnnl_norm::pool
