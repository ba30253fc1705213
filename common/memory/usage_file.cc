#include "common/memory/usage_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <string>
#include <utility>

#include "common/core/error.h"
#include "common/core/log.h"

namespace gradkv {

std::shared_ptr<UsageFile> UsageFile::Create(std::string_view gpu_uuid) {
  UsageRecord first;
  gpu_uuid.copy(first.gpu.data(), first.gpu.size());
  const std::string name(UsageRecord::kFileName);
  FileDescriptor file = FileDescriptor::Open(
      [&name] { return memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING); });

  // Writing takes the page now and the seal keeps it, so no later touch can be a SIGBUS.
  void* mapped = MAP_FAILED;
  if (file && write(file.get(), &first, sizeof(first)) == sizeof(first) &&
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    mapped = mmap(nullptr, sizeof(first), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  }
  if (mapped == MAP_FAILED) {
    const Error error = SystemError("show this store's memory to `gradkv mem`");
    Log().debug("{}", error.what());
    return nullptr;
  }
  return std::make_shared<UsageFile>(std::move(file), static_cast<UsageRecord*>(mapped));
}

UsageFile::~UsageFile() { munmap(record_, sizeof(*record_)); }

void UsageFile::Write(const MemoryUsage& usage) {
  for (std::size_t i = 0; i < kUsageFields.size(); ++i) {
    std::atomic_ref(record_->bytes[i]).store(usage.*kUsageFields[i], std::memory_order_relaxed);
  }
}

}  // namespace gradkv
