// The driver's calls for modules and launches. A launch runs the kernel's body on the host, once
// every address in its table has been checked.
#include <cstring>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "machine.h"

namespace gradkv::fake {
namespace {

struct FatBinaryHeader {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_bytes;
  std::uint64_t bytes;
};

struct Module {
  Card* card;
  std::string_view image;
  char update = 0;  // The addresses of these are the functions' handles.
  char narrow_update = 0;
  char move = 0;
  char short_move = 0;
};

auto& modules = *new std::set<Module*>;

Module& ModuleOf(CUmodule handle, Where where = Where::current()) {
  auto* const loaded = reinterpret_cast<Module*>(handle);
  Require(modules.contains(loaded) && loaded->card == &Current(where),
          "the module must be loaded in this context", where);
  return *loaded;
}

// A GPU faults on a misaligned load, where the host would not.
template <typename Task, typename T>
void Resolve(const Task& task, T*& array, std::size_t width) {
  Require(reinterpret_cast<std::uintptr_t>(array) % (task.aligned ? 4 * width : width) == 0,
          "a kernel's loads and stores must be aligned");
  array = static_cast<T*>(Translate(array, task.size * width, &Current()));
}

void Resolve(UpdateTask& task) {
  const std::size_t width = DTypeSize(task.dtype);
  Resolve(task, task.gradient, DTypeSize(task.gradient_dtype));
  if (task.step.rule != kSumRule || !IsNarrow(task)) Resolve(task, task.value, width);
  if (task.step.rule != kSumRule) Resolve(task, task.weights, width);
  if (task.out != nullptr) Resolve(task, task.out, width);
  if (task.master != nullptr) Resolve(task, task.master, sizeof(float));
  for (int s = 0; s < kStateSlots; ++s) {
    if (!task.step.uses[s]) continue;
    if (!IsNarrow(task)) {
      Resolve(task, task.state[s], sizeof(float));
      continue;
    }
    const std::size_t bytes = narrow::ArrayBytes(task.step.state_dtype, task.state_size);
    task.state[s] = Translate(task.state[s], bytes, &Current());
  }
}

void Resolve(MoveTask& task) {
  if (task.unless_equal != nullptr) {
    task.unless_equal = static_cast<const std::uint64_t*>(
        Translate(task.unless_equal, 2 * sizeof(std::uint64_t), &Current()));
  }
  if (task.from_lane != Lane::kZero) Resolve(task, task.from, LaneSize(task.from_lane));
  if (task.to_lane < Lane::kNorms) return Resolve(task, task.to, LaneSize(task.to_lane));
  MoveTask total = task;
  total.aligned = false;
  total.size = task.to_lane == Lane::kNorms ? sizeof(Norms) / sizeof(double) : 1;
  Resolve(total, task.to, sizeof(double));
}

template <typename Table, typename Given = Table>
void Run(const void* parameter, unsigned blocks, Queue& queue) {
  const Given& given = *static_cast<const Given*>(parameter);
  Require(given.count > 0 && given.count <= Given::kCapacity, "the table must hold its tasks");
  const auto table = std::make_unique<Table>();
  CopyTasks(given, *table);
  if (given.cancelled != nullptr) {
    table->cancelled = static_cast<const std::uint32_t*>(
        Translate(given.cancelled, sizeof(std::uint32_t), &Current()));
  }
  Require(blocks > 0 && blocks == table->blocks, "the grid must cover the table");
  for (unsigned i = 0; i < table->count; ++i) Resolve(table->tasks[i]);
  queue.stream.Launch(*table);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

// Loading waits for the GPU, as it may in the real driver.
GRADKV_FAKE_API CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  std::unique_lock lock(TheMachine().mu);
  Card& card = Current();
  FatBinaryHeader header = {};
  std::memcpy(&header, image, sizeof(header));
  Require(reinterpret_cast<std::uintptr_t>(image) % 8 == 0 && header.magic == 0xba55ed50,
          "the image must be a fat binary, aligned to 8 bytes");
  if (const auto error = Knob("FAKE_NVIDIA_LOAD_ERROR", 0)) return static_cast<CUresult>(error);
  Drain(card, lock);
  auto* const loaded =
      new Module{&card, {static_cast<const char*>(image), header.header_bytes + header.bytes}};
  modules.insert(loaded);
  ++card.objects;
  *handle = reinterpret_cast<CUmodule>(loaded);
  return CUDA_SUCCESS;
}

GRADKV_FAKE_API CUresult cuModuleUnload(CUmodule handle) {
  const std::scoped_lock lock(TheMachine().mu);
  Module* const loaded = &ModuleOf(handle);
  modules.erase(loaded);
  delete loaded;
  --Current().objects;
  return CUDA_SUCCESS;
}

GRADKV_FAKE_API CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle,
                                             const char* name) {
  const std::scoped_lock lock(TheMachine().mu);
  Module& loaded = ModuleOf(handle);
  const std::string_view kernel = name;
  Require(loaded.image.find('\0' + std::string(kernel) + '\0') != std::string_view::npos,
          "the image must have a kernel of that name");
  const std::map<std::string_view, char*> known = {{"gradkv_update", &loaded.update},
                                                   {"gradkv_narrow_update", &loaded.narrow_update},
                                                   {"gradkv_move", &loaded.move},
                                                   {"gradkv_short_move", &loaded.short_move}};
  Require(known.contains(kernel), "the fake runs gradkv's only");
  *function = reinterpret_cast<CUfunction>(known.at(kernel));
  return CUDA_SUCCESS;
}

GRADKV_FAKE_API CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                        unsigned grid_z, unsigned block_x, unsigned block_y,
                                        unsigned block_z, unsigned shared_bytes, CUstream stream,
                                        void** parameters, void** extra) {
  const std::scoped_lock lock(TheMachine().mu);
  Queue& queue = QueueOf(stream, Current());
  Require(block_x == kBlockThreads && grid_y * grid_z * block_y * block_z == 1 &&
              shared_bytes == 0 && parameters != nullptr && extra == nullptr,
          "the launch must have the shape that the kernel was built for");
  const auto* const kernel = reinterpret_cast<const char*>(function);
  for (const Module* const loaded : modules) {
    if (loaded->card != queue.card) continue;
    if (kernel == &loaded->update || kernel == &loaded->narrow_update) {
      const auto& table = *static_cast<const UpdateLaunch*>(parameters[0]);
      for (const UpdateTask& task : std::span(table.tasks, table.count)) {
        Require(IsNarrow(task) == (kernel == &loaded->narrow_update),
                "the kernel must fit the state");
      }
      Run<UpdateLaunch>(parameters[0], grid_x, queue);
      return CUDA_SUCCESS;
    }
    if (kernel == &loaded->short_move) {
      Run<MoveLaunch, ShortMoveLaunch>(parameters[0], grid_x, queue);
      return CUDA_SUCCESS;
    }
    if (kernel == &loaded->move) {
      Run<MoveLaunch>(parameters[0], grid_x, queue);
      return CUDA_SUCCESS;
    }
  }
  Require(false, "the function must be loaded in this context");
  return CUDA_ERROR_INVALID_HANDLE;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace gradkv::fake
