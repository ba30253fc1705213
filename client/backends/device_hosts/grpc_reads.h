#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "client/backends/device_hosts/grpc_schedule.h"
#include "client/backends/device_hosts/row_selection.h"

namespace gradkv {

// The asker posts each owner the rows that it has, and the owner posts them back.
class GrpcReads final : public RemoteReads {
 public:
  GrpcReads(GrpcCoordinator& coordinator, const Peers::Parts& parts, const GrpcSchedule& schedule)
      : coordinator_(coordinator), parts_(parts), schedule_(schedule) {}

  void Receive(Mail::Letter letter);

  void Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out) override;
  bool Serve(const std::function<bool()>& settled) override;
  std::optional<std::vector<const std::byte*>> SpilledValue(KeyId key) override;

  // Goes on answering from what was spilled, on a thread of its own, until all have left.
  void ServeAfterLeaving(std::deque<DeviceKey> keys);

 private:
  // One read, with each owner's answer.
  struct Fetch {
    std::map<int, RowSelection> asked;
    std::map<int, std::string> answers;
    std::optional<Error> refusal;
  };

  std::shared_ptr<Fetch> Ask(KeyId key, Array array, float unwritten, const Rows& rows);
  std::vector<int> Awaited(const Fetch& fetch);

  GrpcCoordinator& coordinator_;
  const Peers::Parts parts_;
  const GrpcSchedule& schedule_;
  std::deque<Mail::Letter> requests_;
  std::map<KeyId, std::shared_ptr<Fetch>> values_;
  std::shared_ptr<Fetch> last_value_;

  std::mutex mu_;  // For the fetches.
  std::uint64_t next_id_ = 0;
  std::map<std::uint64_t, std::shared_ptr<Fetch>> fetches_;
};

}  // namespace gradkv
