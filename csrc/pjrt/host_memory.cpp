#include "pjrt/host_memory.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string_view>
#include <vector>

#include "base/process.h"
#include "pjrt/block_pool.h"

namespace torch_pjrt::pjrt {
namespace {

constexpr size_t kSmallestPooled = size_t{64} << 10;
constexpr size_t kPoolAlignment = 4096;

std::atomic<BlockPool*> pool = nullptr;

int pooled_memalign(void** block, size_t alignment, size_t bytes) {
  if (bytes >= kSmallestPooled && alignment <= kPoolAlignment && !is_forked_child()) {
    *block = pool.load()->allocate(bytes);
    if (*block != nullptr) return 0;
  }
  return posix_memalign(block, alignment, bytes);
}

void pooled_free(void* block) {
  if (!pool.load()->owns(block)) {
    std::free(block);
  } else if (!is_forked_child()) {
    pool.load()->free(block);
  }
}

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.

// The places where the dynamic linker has written the address of an imported function.
std::vector<void**> import_slots(const link_map& library, std::string_view function) {
  std::map<Elf64_Sxword, uintptr_t> entries;
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    entries[entry->d_tag] = entry->d_un.d_val;
  }
  // glibc makes these addresses absolute, and other C libraries do not.
  const auto address = [&](Elf64_Sxword tag) {
    return entries[tag] < library.l_addr ? entries[tag] + library.l_addr : entries[tag];
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  std::vector<void**> slots;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* first = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (const Elf64_Rela& relocation : std::span(first, entries[size] / sizeof(Elf64_Rela))) {
      const size_t symbol = ELF64_R_SYM(relocation.r_info);
      if (symbol != 0 && function == names + symbols[symbol].st_name) {
        slots.push_back(reinterpret_cast<void**>(library.l_addr + relocation.r_offset));
      }
    }
  }
  return slots;
}

bool redirect(const link_map& library, std::string_view function, void* replacement) {
  const std::vector<void**> slots = import_slots(library, function);
  const uintptr_t page = getpagesize();
  for (void** slot : slots) {
    void* start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) / page * page);
    if (mprotect(start, page, PROT_READ | PROT_WRITE) != 0) return false;
    *slot = replacement;
  }
  return !slots.empty();
}

// NOLINTEND(performance-no-int-to-ptr)

rlim_t address_space_limit() {
  rlimit space{};
  rlimit data{};
  getrlimit(RLIMIT_AS, &space);
  getrlimit(RLIMIT_DATA, &data);
  return std::min(space.rlim_cur, data.rlim_cur);
}

bool can_map(int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start != MAP_FAILED && munmap(start, bytes) == 0;
}

bool is_available(int64_t bytes) {
  std::ifstream figures("/proc/meminfo");
  for (std::string word; figures >> word;) {
    int64_t kibibytes = 0;
    if (word == "MemAvailable:" && figures >> kibibytes) return bytes <= kibibytes * 1024;
  }
  return true;
}

}  // namespace

void pool_large_allocations(void* library) {
  link_map* loaded = nullptr;
  if (pool != nullptr || dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) return;
  const size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  // The pool's addresses would count against a limit, and leave too few for the rest.
  if (address_space_limit() / 4 < bytes) return;
  pool = new BlockPool(bytes);
  if (redirect(*loaded, "free", reinterpret_cast<void*>(&pooled_free))) {
    redirect(*loaded, "posix_memalign", reinterpret_cast<void*>(&pooled_memalign));
  }
}

void* allocate_block(int64_t bytes) {
  constexpr size_t kCacheLine = 64;
  void* block = nullptr;
  const auto allocate = pool != nullptr ? pooled_memalign : posix_memalign;
  if (allocate(&block, kCacheLine, bytes) != 0) throw std::bad_alloc();
  return block;
}

void free_block(void* block) { pool != nullptr ? pooled_free(block) : std::free(block); }

void trim_pool() {
  if (pool != nullptr) pool.load()->trim();
}

void trim_heap() { malloc_trim(0); }

bool host_can_give(int64_t bytes) {
  // For less, it is not worth asking what other processes have left.
  constexpr int64_t kLargeBytes = int64_t{256} << 20;
  if (bytes >= kLargeBytes && !is_available(bytes)) return false;
  if (bytes == 0 || pool != nullptr || address_space_limit() == RLIM_INFINITY) return true;
  // The compiler aborts if it finds no room, so some is kept for it.
  return can_map(bytes + 4 * std::min(bytes, kLargeBytes / 4));
}

}  // namespace torch_pjrt::pjrt
