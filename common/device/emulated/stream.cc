#include "common/device/emulated/stream.h"

#include <chrono>
#include <cstring>
#include <thread>

#include "common/kernels/cuda/body.h"

namespace gradkv::emulated {
namespace {

class EmulatedEvent final : public Event {
 public:
  EmulatedEvent(std::shared_ptr<Timeline> timeline, std::shared_ptr<Timeline::Work> mark)
      : timeline_(std::move(timeline)), mark_(std::move(mark)) {}

  bool Done() override {
    if (!mark_->done) timeline_->Run();
    return mark_->done;
  }

  void Synchronize() override {
    while (!Done()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }

  const std::shared_ptr<Timeline::Work>& mark() const { return mark_; }

 private:
  std::shared_ptr<Timeline> timeline_;
  std::shared_ptr<Timeline::Work> mark_;
};

// Backwards, which shows up any task that counts on an earlier one of its launch.
template <typename Table>
bool RunGrid(const Table& launch) {
  for (unsigned block = launch.blocks; block-- > 0;) {
    const unsigned task = gpu::FindTask(launch, block);
    for (unsigned thread = 0; thread < kBlockThreads; ++thread) {
      gpu::RunTile(launch.tasks[task], block - launch.first_block[task], thread);
    }
  }
  return true;
}

}  // namespace

void EmulatedStream::Copy(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  Add([=] {
    std::memcpy(to, from, bytes);
    return true;
  });
}

void EmulatedStream::Launch(const UpdateLaunch& launch) {
  Add([table = std::make_shared<UpdateLaunch>(launch)] { return RunGrid(*table); });
}

void EmulatedStream::Launch(const MoveLaunch& launch) {
  Add([table = std::make_shared<MoveLaunch>(launch)] { return RunGrid(*table); });
}

std::shared_ptr<Event> EmulatedStream::Record() {
  return std::make_shared<EmulatedEvent>(timeline_, Add([] { return true; }));
}

void EmulatedStream::Wait(const Event& event) {
  Add([mark = static_cast<const EmulatedEvent&>(event).mark()] { return mark->done.load(); });
}

}  // namespace gradkv::emulated
