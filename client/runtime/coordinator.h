#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gradkv/error.h"

namespace gradkv {

class ShmCoordinator;

// Why something has not happened yet.
struct Stall {
  std::string what;          // `round 7 of "w"`, or "barrier".
  std::vector<int> missing;  // In order.

  // If no rank of this host is missing: a server, or ranks that one has named. It may be out of
  // date, so it only goes into messages.
  std::string elsewhere = {};
};

// The control plane: a store's workers as one of them sees the others, over shared memory or
// through servers. Session and Collectives build every wait and collective call on it. Ranks are
// the job's. Thread-safe.
class Coordinator {
 public:
  virtual ~Coordinator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual int leader() const { return 0; }  // See Elastic. It changes only in a gather.

  // Those that share memory with this worker. Its wakeups and the store's failure are there.
  virtual ShmCoordinator& host() = 0;

  // Fails the store on every rank. The first cause is kept.
  virtual void Fail(const Error& cause) = 0;

  // The store has failed: lets go of callers' tensors. May be repeated.
  virtual void Halt() noexcept {}

  // Numbered messages for everyone. A worker may publish n + 1 once all have published n.
  virtual void Publish(std::uint64_t number, std::string_view call, std::string_view message) = 0;
  virtual bool AllPublished(std::uint64_t number) const = 0;
  virtual Stall ExplainUnpublished(std::uint64_t number) const = 0;  // Leaves `what` empty.
  virtual std::string_view Read(int rank, std::uint64_t number) const = 0;
  virtual std::size_t best_message_bytes() const = 0;  // For sending much, in many.

  // This worker can do nothing more until its count of wakeups moves on from `seen`. Once all say
  // so, the store fails with who waits for what. Repeat it for as long as it holds.
  virtual void ReportBlocked(std::uint32_t seen, std::string_view waits_for) = 0;

  // Says goodbye, so that the others do not take this worker's exit for a death.
  virtual void Leave() = 0;

  // Ranks that are known here to have left, in order. A server looks after the rest.
  virtual std::vector<int> Departed() const = 0;
};

}  // namespace gradkv
