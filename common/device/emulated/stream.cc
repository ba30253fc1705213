#include "common/device/emulated/stream.h"

#include <chrono>
#include <cstring>
#include <thread>

#include "common/device/emulated/meter.h"
#include "common/kernels/cuda/narrow_body.h"

namespace gradkv::emulated {
namespace {

class EmulatedEvent final : public Event {
 public:
  EmulatedEvent(std::shared_ptr<Timeline> timeline, std::shared_ptr<Timeline::Work> mark)
      : timeline_(std::move(timeline)), mark_(std::move(mark)) {}

  bool Done() override {
    if (!mark_->done && !Meter::Get().held) timeline_->Run();
    return mark_->done;
  }

  void Synchronize() override {
    ++Meter::Get().host_waits;
    Reach();
  }

  void Reach() const {
    while (!mark_->done) {
      timeline_->Run(Meter::Get().held ? mark_.get() : nullptr);
      if (!mark_->done) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  const std::shared_ptr<Timeline::Work>& mark() const { return mark_; }

 private:
  std::shared_ptr<Timeline> timeline_;
  std::shared_ptr<Timeline::Work> mark_;
};

void RunThread(const MoveTask& task, unsigned tile, unsigned thread) {
  gpu::RunTile(task, tile, thread);
}

void RunThread(const UpdateTask& task, unsigned tile, unsigned thread) {
  IsNarrow(task) ? gpu::RunNarrowTile(task, tile, thread) : gpu::RunTile(task, tile, thread);
}

// Backwards, which shows up any task that counts on an earlier one of its launch.
template <typename Table>
void RunGrid(const Table& launch) {
  if (launch.cancelled != nullptr && *launch.cancelled != 0) return;
  for (unsigned block = launch.blocks; block-- > 0;) {
    const unsigned task = gpu::FindTask(launch, block);
    for (unsigned thread = 0; thread < kBlockThreads; ++thread) {
      RunThread(launch.tasks[task], block - launch.first_block[task], thread);
    }
  }
}

}  // namespace

void EmulatedStream::Copy(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  Call([=] {
    Meter::Get().CountMove(to, from, bytes);
    std::memcpy(to, from, bytes);
  });
}

void EmulatedStream::Launch(const UpdateLaunch& launch) {
  Call([table = std::make_shared<UpdateLaunch>(launch)] { RunGrid(*table); });
}

void EmulatedStream::Launch(const MoveLaunch& launch) {
  Call([table = std::make_shared<MoveLaunch>(launch)] {
    for (const MoveTask& task : std::span(table->tasks, table->count)) {
      if (gpu::IsNeedless(task)) continue;
      Meter::Get().CountMove(task.to, task.from, task.size * LaneSize(task.from_lane));
    }
    RunGrid(*table);
  });
}

void EmulatedStream::Call(std::function<void()> work) {
  if (is_callers_) return work();
  Add([work = std::move(work)] {
    work();
    return true;
  });
}

std::shared_ptr<Event> EmulatedStream::Record() {
  return std::make_shared<EmulatedEvent>(timeline_, Add([] { return true; }));
}

void EmulatedStream::Wait(const Event& event) {
  const auto& awaited = static_cast<const EmulatedEvent&>(event);
  if (is_callers_) return awaited.Reach();
  Add([mark = awaited.mark()] { return mark->done.load(); });
}

}  // namespace gradkv::emulated
