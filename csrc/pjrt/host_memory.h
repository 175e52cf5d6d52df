// The CPU plugin allocates a program's scratch memory and outputs anew on each launch, and the C
// library unmaps large blocks when they are freed. Faulting their pages in again takes a third of
// a training step. The plugin has no allocator option, and tuning malloc slows the whole process,
// so the plugin's own imports of posix_memalign and free are pointed at a pool instead.
#pragma once

#include <cstdint>

namespace torch_pjrt::pjrt {

// `library` is a handle from dlopen. One that allocates in another way is merely not helped.
void pool_large_allocations(void* library);
// A block from the pool if it is large and there is one, else from malloc. Throws std::bad_alloc.
void* allocate_block(int64_t bytes);
void free_block(void* block);
// These give free pages back to the system: the pool's, and those that the compiler left in malloc.
void trim_pool();
void trim_heap();
// Whether the system would give so many more bytes now, and neither refuse them, as `ulimit -v`
// does, nor end the process.
bool host_can_give(int64_t bytes);

}  // namespace torch_pjrt::pjrt
