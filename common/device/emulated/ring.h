// Collectives among emulated devices, in one process or many.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/device/device.h"
#include "common/device/emulated/timeline.h"

namespace gradkv::emulated {

// The memory through which a ring's data passes. Its id works while it lives.
class RingFile {
 public:
  RingFile();
  RingFile(const RingFile&) = delete;
  RingFile& operator=(const RingFile&) = delete;
  ~RingFile();

  std::string id() const;

 private:
  int fd_;
};

// It sums in the order of a ring, as NCCL does. Where NCCL would hang, on collectives that do not
// match, it fails and says how they differ.
std::unique_ptr<Communicator> JoinRing(std::shared_ptr<Timeline> timeline, std::string_view id,
                                       int first, int members, int size);

}  // namespace gradkv::emulated
