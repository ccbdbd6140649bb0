// Stands in for torch's CPU allocator, and hands it everything but large blocks in a scope.
#pragma once

namespace dnnl_norm::pool {

// Only the first call acts. False if the pool is off, or another allocator was there first.
bool install();

// Only after install() has returned true.
void end_step();

bool holds(const void* data);
bool wants_huge_pages();

}  // namespace dnnl_norm::pool
