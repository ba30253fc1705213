// The fake libraries catch the mistakes that they are there to catch.
#include "fake_gpus.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "common/device/launcher.h"

namespace gradkv::conformance {
namespace {

constexpr std::size_t kBytes = 256;

// Two GPUs, each with a stream and some memory.
struct Rig {
  Rig() {
    prctl(PR_SET_DUMPABLE, 0);  // No core files.
    for (int index = 0; index < 2; ++index) {
      const auto& gpu = gpus.emplace_back(platform->Open(index));
      gpu->LoadKernels();
      members.push_back({streams.emplace_back(gpu->NewStream()).get(), gpu->Allocate(kBytes)});
    }
  }

  std::byte* memory(int gpu) const { return static_cast<std::byte*>(members[gpu].buffer); }

  Communicator& Connect() {
    ring = platform->Connect(platform->NewCommunicatorId(), gpus, 0, 2);
    return *ring;
  }

  Communicator& ConnectAndWait() {
    for (Connect(); !ring->Ready();) continue;
    return *ring;
  }

  void Move(void* to, const void* from, std::size_t bytes) const {
    Launcher launcher;
    launcher.Target(*streams[0]);
    launcher.AddCopy(to, from, bytes);
    launcher.Flush();
  }

  std::shared_ptr<Platform> platform = OpenCuda();
  std::vector<std::shared_ptr<Gpu>> gpus;
  std::vector<std::unique_ptr<Stream>> streams;
  std::vector<Communicator::Member> members;
  std::unique_ptr<Communicator> ring;
};

void ExpectCaught(const char* message, void (*mistake)(Rig&)) {
  EXPECT_DEATH(
      {
        Rig rig;
        mistake(rig);
        _exit(0);
      },
      message);
}

TEST_F(FakeGpus, CatchesMistakesWithMemory) {
  ExpectCaught("", [](Rig& r) {
    std::signal(SIGSEGV, SIG_DFL);  // It is meant, so no sanitizer should report it.
    *static_cast<volatile std::byte*>(r.memory(0)) = {};
  });
  ExpectCaught("edge", [](Rig& r) { r.streams[0]->Copy(r.memory(0) + 1, r.memory(1), kBytes); });
  ExpectCaught("edge", [](Rig& r) { r.Move(r.memory(0) + kBytes - 3, r.memory(0), 4); });
  ExpectCaught("this GPU's", [](Rig& r) { r.Move(r.memory(0), r.memory(1), 4); });
  ExpectCaught("device memory", [](Rig& r) { r.Move(r.memory(0), &r, 4); });
  ExpectCaught("must not overlap", [](Rig& r) {
    const auto page = static_cast<std::size_t>(getpagesize());
    const std::shared_ptr<void> pages(std::aligned_alloc(page, 2 * page), std::free);
    const auto pin = r.gpus[0]->Pin(pages.get(), 2 * page);
    r.gpus[1]->Pin(pages.get(), page);
  });
  ExpectCaught("outlive", [](Rig& r) {
    r.streams.clear();
    r.gpus.clear();
  });
}

TEST_F(FakeGpus, CatchesMistakesWithNccl) {
  ExpectCaught("reported success", [](Rig& r) { r.Connect().AllGather(r.members, 4); });
  ExpectCaught("is NCCL's", [](Rig& r) {
    r.ConnectAndWait().AllGather(r.members, 4);
    r.streams[1]->Record();
  });
  ExpectCaught("this context's", [](Rig& r) {
    std::swap(r.members[0].stream, r.members[1].stream);
    r.ConnectAndWait().AllGather(r.members, 4);
  });
  ExpectCaught("edge", [](Rig& r) { r.ConnectAndWait().AllGather(r.members, kBytes); });
}

}  // namespace
}  // namespace gradkv::conformance
