#include "client/runtime/shm/shared_value.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/memory/host_memory.h"

namespace gradkv {
namespace {

// A script that writes all of a weight in every step would pay a fault for each page each time. So
// a view that is written again right after it was given up stays private for up to so many scans.
constexpr int kMostIdleScans = 31;

// One entry for each page. Empty if they cannot be read.
std::vector<std::uint64_t> ReadPageMap(const FileDescriptor& map, const std::byte* begin,
                                       const std::byte* end) {
  std::vector<std::uint64_t> entries((end - begin) / PageSize());
  const auto bytes = static_cast<ssize_t>(entries.size() * sizeof(entries[0]));
  const auto at = reinterpret_cast<std::uintptr_t>(begin) / PageSize() * sizeof(entries[0]);
  if (pread(map.get(), entries.data(), bytes, static_cast<off_t>(at)) != bytes) entries.clear();
  return entries;
}

FileDescriptor OpenPageMap() {
  return FileDescriptor::Open([] { return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC); });
}

// Present or in swap, and not the file's.
bool IsPrivate(std::uint64_t entry) { return (entry >> 62) != 0 && ((entry >> 61) & 1) == 0; }

long PageFaults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

}  // namespace

ValueMappings::ValueMappings(const FileDescriptor& file, std::size_t offset, std::size_t size)
    : bytes(size), shared(file.Map(offset, size)) {
  if (shared == nullptr) throw SystemError("map shared memory");
  void* const own = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                         file.get(), static_cast<off_t>(offset));
  if (own == MAP_FAILED) {
    FileDescriptor::Unmap(shared, bytes);
    throw SystemError("map shared memory");
  }
  view = static_cast<std::byte*>(own);
}

ValueMappings::~ValueMappings() {
  munmap(view, bytes);
  FileDescriptor::Unmap(shared, bytes);
}

struct SharedValue::Registry {
  std::mutex mu;  // Guards the state of all of them too.
  std::set<SharedValue*> values;

  // Never destroyed: a store may be closed while the program exits.
  static Registry& Get() {
    static Registry* const registry = [] {
      const auto before = [] {
        Get().mu.lock();
        for (SharedValue* const value : Get().values) value->MakePrivate();
      };
      const auto in_child = [] {
        Get().values.clear();
        Get().mu.unlock();
      };
      pthread_atfork(before, [] { Get().mu.unlock(); }, in_child);
      return new Registry;
    }();
    return *registry;
  }
};

bool SharedValue::Supported() {
  static const bool supported = [] {
    const FileDescriptor file =
        FileDescriptor::Open([] { return memfd_create("gradkv", MFD_CLOEXEC); });
    if (!file || ftruncate(file.get(), static_cast<off_t>(2 * PageSize())) != 0) return false;
    const ValueMappings pages(file, 0, 2 * PageSize());
    volatile std::byte* const view = pages.view;
    view[PageSize()] = view[0];
    const auto entries = ReadPageMap(OpenPageMap(), pages.view, pages.view + pages.bytes);
    return !entries.empty() && !IsPrivate(entries[0]) && IsPrivate(entries[1]);
  }();
  return supported;
}

SharedValue::SharedValue(std::shared_ptr<ValueMappings> mappings, std::size_t offset,
                         std::size_t bytes)
    : mappings_(std::move(mappings)), offset_(offset), bytes_(RoundUp(bytes, PageSize())) {
  const std::scoped_lock lock(Registry::Get().mu);
  Registry::Get().values.insert(this);
}

SharedValue::~SharedValue() {
  const std::scoped_lock lock(Registry::Get().mu);
  Registry::Get().values.erase(this);
}

std::shared_ptr<void> SharedValue::Lend() {
  const auto give_back = [mappings = mappings_, bytes = bytes_, weak = weak_from_this()](void* at) {
    const std::shared_ptr<SharedValue> value = weak.lock();
    const std::scoped_lock lock(Registry::Get().mu);
    madvise(at, bytes, MADV_DONTNEED);
    if (!value) return;
    value->lent_ = false;
    value->private_.clear();
  };
  const std::scoped_lock lock(Registry::Get().mu);
  lent_ = true;
  return {static_cast<void*>(view()), give_back};
}

void SharedValue::Scan(std::span<SharedValue* const> values) {
  if (values.empty()) return;
  // No page becomes private without a fault, and counting those costs far less than a look.
  const long faults = PageFaults();
  std::vector<SharedValue*> due;
  for (SharedValue* const value : values) {
    if (std::exchange(value->faults_, faults) != faults) due.push_back(value);
  }
  std::ranges::sort(due, {}, &SharedValue::view);
  const FileDescriptor map = due.empty() ? FileDescriptor() : OpenPageMap();
  const auto end_of = [](const SharedValue* value) { return value->view() + value->bytes_; };

  const std::scoped_lock lock(Registry::Get().mu);
  for (std::size_t first = 0, end = 1; first < due.size(); first = end++) {
    while (end < due.size() && due[end]->view() == end_of(due[end - 1])) ++end;
    const auto entries = ReadPageMap(map, due[first]->view(), end_of(due[end - 1]));
    for (SharedValue* const value : std::span(due).subspan(first, end - first)) {
      if (entries.empty()) {
        value->MakePrivate();  // Then the comparison finds any edit.
        continue;
      }
      const std::size_t page = (value->view() - due[first]->view()) / PageSize();
      value->TakeEntries(std::span(entries).subspan(page, value->bytes_ / PageSize()));
    }
  }
  for (SharedValue* const value : values) value->Compare();
}

void SharedValue::TakeEntries(std::span<const std::uint64_t> entries) {
  private_.clear();
  for (auto end = entries.begin(); end != entries.end();) {
    const auto first = std::find_if(end, entries.end(), IsPrivate);
    end = std::find_if_not(first, entries.end(), IsPrivate);
    if (first == end) break;
    private_.push_back({(first - entries.begin()) * PageSize(), (end - first) * PageSize()});
  }
}

void SharedValue::Compare() {
  edited_ = std::ranges::any_of(private_, [this](const Run& run) {
    return std::memcmp(view() + run.offset, shared() + run.offset, run.bytes) != 0;
  });
  if (private_.empty()) {
    if (++idle_scans_ > 2) idle_limit_ = idle_scans_ = 0;  // A step has two scans.
  } else if (edited_) {
    idle_scans_ = 0;
  } else if (++idle_scans_ > idle_limit_ && madvise(view(), bytes_, MADV_DONTNEED) == 0) {
    private_.clear();
    idle_scans_ = 0;
    idle_limit_ = std::min((2 * idle_limit_) + 1, kMostIdleScans);
  }
}

// A page that is private already may be shared with an earlier child, and a write would copy it.
void SharedValue::MakePrivate() {
  if (!lent_ || (private_.size() == 1 && private_[0].bytes == bytes_)) return;
  for (std::size_t page = 0; page < bytes_; page += PageSize()) {
    volatile auto& first = *reinterpret_cast<std::atomic<unsigned char>*>(view() + page);
    for (unsigned char seen = first; !first.compare_exchange_weak(seen, seen);) {
    }
  }
  private_ = {{0, bytes_}};
}

void SharedValue::Detach() {
  const std::scoped_lock lock(Registry::Get().mu);
  MakePrivate();
}

void SharedValue::Refresh(CpuBatch& batch) const {
  const std::scoped_lock lock(Registry::Get().mu);
  for (const Run& run : private_) {
    batch.AddCopy(view() + run.offset, shared() + run.offset, run.bytes);
  }
}

}  // namespace gradkv
