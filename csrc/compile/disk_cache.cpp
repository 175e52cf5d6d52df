#include "compile/disk_cache.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <random>
#include <system_error>
#include <vector>

#include "base/cache_key.h"
#include "base/text.h"

namespace torch_pjrt::compile {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEntry = ".xla-program";
constexpr std::string_view kUnfinished = ".xla-partial";
constexpr size_t kChecksumSize = 16;
// An unfinished file that is older than this has lost its writer.
constexpr std::chrono::minutes kLongestWrite(10);

std::string checksum(std::string_view bytes) {
  uint64_t hash = bytes.size();
  for (size_t start = 0; start < bytes.size(); start += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + start, std::min(sizeof(word), bytes.size() - start));
    hash = scramble(hash ^ word) + start;
  }
  return str_cat(std::hex, std::setfill('0'), std::setw(kChecksumSize), hash);
}

// An entry is this, the program's checksum, and the program.
std::string heading_of(const DiskCache& cache, const std::string& key) {
  return str_cat("torch-pjrt program 1\n", cache.context, '\n', key.size(), '\n', key);
}

fs::path path_of(const DiskCache& cache, const std::string& heading) {
  return cache.folder / str_cat(checksum(heading), kEntry);
}

// Other processes may be doing the same, so any file may vanish meanwhile.
void trim(const DiskCache& cache) {
  struct Entry {
    fs::file_time_type last_use;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code gone;
  for (const fs::directory_entry& file : fs::directory_iterator(cache.folder)) {
    const fs::file_time_type written = file.last_write_time(gone);
    if (gone) continue;
    if (file.path().extension() == kEntry) {
      const auto bytes = static_cast<int64_t>(file.file_size(gone));
      if (!gone) entries.push_back({written, bytes, file.path()});
    } else if (file.path().extension() == kUnfinished &&
               fs::file_time_type::clock::now() - written > kLongestWrite) {
      fs::remove(file.path(), gone);
    }
  }
  std::ranges::sort(entries, std::greater(), &Entry::last_use);
  int64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > cache.capacity_bytes) fs::remove(entry.path, gone);
  }
}

}  // namespace

std::optional<std::string> DiskCache::find(const std::string& key) const {
  const std::string heading = heading_of(*this, key);
  const fs::path path = path_of(*this, heading);
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return std::nullopt;
  std::string entry = str_cat(std::ifstream(path, std::ios::binary).rdbuf());
  const size_t start = heading.size() + kChecksumSize;
  if (entry.size() < start || !entry.starts_with(heading) ||
      entry.substr(heading.size(), kChecksumSize) !=
          checksum(std::string_view(entry).substr(start))) {
    return std::nullopt;
  }
  if (!read_only) fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return entry.erase(0, start);
}

void DiskCache::store(const std::string& key, const std::string& program) const {
  const std::string heading = heading_of(*this, key);
  if (std::ssize(heading) + std::ssize(program) > capacity_bytes) return;
  fs::create_directories(folder);
  std::random_device random;
  const fs::path unfinished = folder / str_cat(std::hex, random(), random(), kUnfinished);
  try {
    std::ofstream file(unfinished, std::ios::binary);
    file << heading << checksum(program) << program;
    file.close();
    if (!file) throw std::system_error(errno, std::generic_category(), unfinished);
    fs::rename(unfinished, path_of(*this, heading));
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove(unfinished, ignored);
    throw;
  }
  trim(*this);
}

}  // namespace torch_pjrt::compile
