#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "client/runtime/shm/shared_heap.h"

namespace gradkv {

// Records in shared memory of which every worker keeps an array, such as one for each key of an
// Init. Make it, gather every worker's address, then join.
template <typename Record>
class ControlBlock {
 public:
  ControlBlock(Pool& pool, SharedHeap& heap, std::size_t count)
      : heap_(heap), own_(pool.Allocate(count * sizeof(Record), Purpose::kStaging)) {
    std::uninitialized_default_construct_n(&own(0), count);
  }

  std::string address() const { return std::to_string(heap_.Locate(own_.data(), own_.size())); }

  void Join(const std::vector<std::string>& addresses) {
    for (const std::string& address : addresses) {
      by_rank_.push_back(
          reinterpret_cast<Record*>(heap_.Resolve(std::stoull(address), own_.size())));
    }
  }

  Record& own(std::size_t index) const { return reinterpret_cast<Record*>(own_.data())[index]; }
  Record& at(int rank, std::size_t index) const { return by_rank_[rank][index]; }

  // Leaves this worker's records in place for those that stay.
  void Abandon() { own_.Abandon(); }

 private:
  SharedHeap& heap_;
  Buffer own_;
  std::vector<Record*> by_rank_;
};

}  // namespace gradkv
