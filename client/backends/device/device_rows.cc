#include "client/backends/device/device_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/kernels/cpu/fused_pass.h"

namespace gradkv {
namespace {

constexpr std::size_t kWindowBytes = std::size_t{1} << 20;
constexpr std::size_t kLeastWindowBytes = 256;

// The blocks that the run touches come to the host, as a shorter array of the same kind.
void ReadNarrow(Stream& stream, StoredArray stored, const Run& run, void* to) {
  const std::size_t first = run.begin - (run.begin % narrow::kBlock);
  const std::size_t size = narrow::Padded(run.begin + run.size) - first;
  std::vector<std::byte> blocks(narrow::ArrayBytes(stored.state_dtype, size));
  if (stored.state_dtype == StateDType::kBFloat16) {
    stream.Copy(blocks.data(), stored.data + (2 * first), 2 * size);
  } else {
    stream.Copy(blocks.data(), stored.data + first, size);
    stream.Copy(blocks.data() + size,
                stored.data + narrow::Padded(stored.size) + (2 * first / narrow::kBlock),
                2 * size / narrow::kBlock);
  }
  stream.Synchronize();
  stored.data = blocks.data();
  stored.size = size;
  stored.Read(run.begin - first, run.size, 0, to);
}

// Copies some elements of an array to the host. An offloaded average of 16 bits is read as float32.
void ReadRun(const Member& member, const Shard& shard, Array array, std::size_t width,
             const Run& run, void* out) {
  void* const to = Advance(out, run.position * width);
  if (shard.View(array).is_narrow()) return ReadNarrow(*member.side, shard.View(array), run, to);
  if (array == Array::kAverage && shard.average_dtype() != DType::kFloat32) {
    const void* const from = shard.Find(array) + (run.begin * DTypeSize(shard.average_dtype()));
    const Pass widening{.step = {},
                        .gradient_dtype = shard.average_dtype(),
                        .gradients = &from,
                        .num_gradients = 1,
                        .value = to};
    RunPassOnCpu(widening, 0, run.size);
    return;
  }
  member.side->Copy(to, shard.Find(array) + (run.begin * width), run.size * width);
  member.side->Synchronize();
}

}  // namespace

// A block of a GPU's memory and its twin on the host, so that many small runs cost one copy.
class DeviceRows::Window {
 public:
  Window(const Member& member, const Buffer& block)
      : member_(member), host_(block.size()), gpu_(block) {}

  std::byte* host() { return host_.data(); }
  std::byte* gpu() const { return gpu_.data(); }

  // Calls take(done, count, offset) for each part of a run, and flush() whenever it is full.
  template <typename Take, typename Flush>
  void Add(std::size_t size, std::size_t element_bytes, const Take& take, const Flush& flush) {
    for (std::size_t done = 0; done < size;) {
      if (used_ == host_.size()) flush();
      const std::size_t count = std::min(size - done, (host_.size() - used_) / element_bytes);
      take(done, count, std::exchange(used_, used_ + (count * element_bytes)));
      done += count;
    }
  }

  void Upload() { member_.side->Copy(gpu(), host(), std::exchange(used_, 0)); }
  void Download() { member_.side->Copy(host(), gpu(), std::exchange(used_, 0)); }

 private:
  const Member& member_;
  std::vector<std::byte> host_;
  const Buffer& gpu_;
  std::size_t used_ = 0;
};

// A shortage here would fail the store, so a full GPU makes do with a smaller block.
DeviceRows::Window DeviceRows::WindowOn(std::size_t gpu) {
  blocks_.resize(ring_.members.size());
  Pool& pool = ring_.members[gpu].memory->pool();
  for (std::size_t bytes = kWindowBytes; !blocks_[gpu]; bytes /= 4) {
    blocks_[gpu] = bytes > kLeastWindowBytes ? pool.TryAllocate(bytes, Purpose::kStaging)
                                             : pool.Allocate(bytes, Purpose::kStaging);
  }
  return {ring_.members[gpu], blocks_[gpu]};
}

void Upload(Stream& stream, void* to, std::size_t size, std::size_t element_bytes,
            const std::function<void(std::size_t, std::size_t, void*)>& make) {
  const std::size_t most = kWindowBytes / element_bytes;
  std::vector<std::byte> window(std::min(size, most) * element_bytes);
  for (std::size_t first = 0; first < size; first += most) {
    const std::size_t count = std::min(most, size - first);
    make(first, count, window.data());
    stream.Copy(Advance(to, first * element_bytes), window.data(), count * element_bytes);
    stream.Synchronize();
  }
}

// The host sums the duplicates, so each run is one task of the update kernel.
void DeviceRows::Apply(KeyId id, std::span<const RowBlock* const> blocks) {
  DeviceKey& key = keys_[id];
  for (DeviceKey::Own& own : key.own) {
    const Member& member = ring_.members[own.gpu];
    const auto fill = [&](float* array, std::size_t size, float value) {
      Upload(*member.side, array, size, sizeof(float),
             [value](std::size_t /*first*/, std::size_t count, void* window) {
               Shard::FillOnCpu(static_cast<float*>(window), count, value);
             });
    };
    const auto runs = Merge(blocks, own.slice.begin, own.slice.end(), key.dtype);
    if (blocks.front()->terms.measures) {
      own.shard.norms() = MeasureRuns(runs, key.dtype);
      continue;
    }
    Pass pass = own.shard.BeginRowRound(blocks.front()->terms, fill);
    if (runs.empty()) continue;

    Pass sum;
    sum.gradient_dtype = pass.dtype;
    sum.dtype = pass.gradient_dtype = IsTrainable(pass.dtype) ? DType::kFloat32 : pass.dtype;
    const std::size_t width = DTypeSize(sum.dtype);
    Window window = WindowOn(own.gpu);
    std::vector<Run> waiting;  // Their positions are bytes into the window.
    const auto flush = [&] {
      window.Upload();
      launcher_.Target(*member.side);
      for (const auto& [begin, size, position] : std::exchange(waiting, {})) {
        const std::byte* const gradient = window.gpu() + position;
        if (IsTrainable(pass.dtype)) {
          launcher_.AddUpdate(pass, begin, size, gradient, nullptr);
        } else {
          launcher_.AddCopy(Advance(pass.value, begin * width), gradient, size * width);
        }
      }
      launcher_.Flush();
      member.side->Synchronize();
    };
    std::vector<const void*> gradients;
    for (const RunMerger::Merged& run : runs) {
      const auto take = [&](std::size_t done, std::size_t count, std::size_t offset) {
        gradients.clear();
        for (const void* const gradient : run.gradients) {
          gradients.push_back(static_cast<const std::byte*>(gradient) +
                              (done * DTypeSize(pass.dtype)));
        }
        sum.gradients = gradients.data();
        sum.num_gradients = gradients.size();
        sum.value = window.host() + offset;
        RunPassOnCpu(sum, 0, count);
        waiting.push_back({run.begin + done, count, offset});
      };
      window.Add(run.size, width, take, flush);
    }
    flush();
  }
}

void DeviceRows::Read(KeyId id, Array array, float unwritten, const Rows& rows, void* out) {
  const DeviceKey& key = keys_[id];
  const std::size_t width = DTypeSize(DTypeOf(array, key.dtype));
  for (const DeviceKey::Own& own : key.own) {
    const std::byte* const shard = own.shard.Find(array);
    if (shard == nullptr || own.slice.size == 0) {
      GatherRuns(rows, own.slice.begin, own.slice.end(), own.shard.View(array), unwritten, out);
      continue;
    }
    const Member& member = ring_.members[own.gpu];
    // One run is a whole array, which then takes no GPU memory.
    if (rows.ids.size() == 1 || array == Array::kAverage || own.shard.View(array).is_narrow()) {
      ForEachRun(rows, own.slice.begin, own.slice.end(),
                 [&](const Run& run) { ReadRun(member, own.shard, array, width, run, out); });
      continue;
    }
    Window window = WindowOn(own.gpu);
    std::vector<Run> waiting;  // They begin at a byte of the window.
    const auto flush = [&] {
      launcher_.Flush();
      window.Download();
      member.side->Synchronize();
      for (const auto& [offset, size, position] : std::exchange(waiting, {})) {
        std::memcpy(Advance(out, position * width), window.host() + offset, size * width);
      }
    };
    launcher_.Target(*member.side);
    ForEachRun(rows, own.slice.begin, own.slice.end(), [&](const Run& run) {
      const auto take = [&](std::size_t done, std::size_t count, std::size_t offset) {
        launcher_.AddCopy(window.gpu() + offset, shard + ((run.begin + done) * width),
                          count * width);
        waiting.push_back({offset, count, run.position + done});
      };
      window.Add(run.size, width, take, flush);
    });
    if (!waiting.empty()) flush();
  }
}

// Values first: where the host has no room, only a later read of that array fails.
void DeviceRows::Spill() {
  for (int array = 0; array < kNumReadableArrays; ++array) {
    for (const DeviceKey& key : keys_) Spill(key, static_cast<Array>(array));
  }
}

void DeviceRows::Spill(const DeviceKey& key, Array array) {
  if (key.own.empty() || key.own.front().shard.Find(array) == nullptr) return;
  Announcement& announcement = key.announcement(group_.rank());
  const std::size_t begin = key.own.front().slice.begin;
  const std::size_t width = DTypeSize(DTypeOf(array, key.dtype));
  const std::size_t bytes = (key.own.back().slice.end() - begin) * width;
  void* copy = nullptr;
  try {
    copy = group_.heap()->Allocate(bytes);
  } catch (const Error& error) {
    Log().debug("while closing: {}", error.what());
  }
  announcement.lost[static_cast<int>(array)] = copy == nullptr;
  if (copy == nullptr) return;
  for (const DeviceKey::Own& own : key.own) {
    const Run whole{0, own.slice.size, own.slice.begin - begin};
    ReadRun(ring_.members[own.gpu], own.shard, array, width, whole, copy);
  }
  announcement.rows.arrays[static_cast<int>(array)] = group_.heap()->Locate(copy, bytes);
}

std::vector<Norms> DeviceRows::AverageNorms(std::span<const KeyId> ids) {
  std::vector<Norms> totals(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {  // Rows are measured on the host.
    for (DeviceKey::Own& own : keys_[ids[i]].own) totals[i].Add(own.shard.norms());
  }
  const std::size_t bytes = ids.size() * sizeof(Norms);
  for (std::size_t gpu = 0; bytes > 0 && gpu < ring_.members.size(); ++gpu) {
    Stream& side = *ring_.members[gpu].side;
    StreamPool& memory = *ring_.members[gpu].memory;
    Buffer on_gpu = memory.Borrow(bytes, nullptr);
    std::vector<Norms> shares(ids.size());
    QueueNorms(ids, gpu, side, reinterpret_cast<Norms*>(on_gpu.data()));
    side.Copy(shares.data(), on_gpu.data(), bytes);
    side.Synchronize();
    memory.Return(std::move(on_gpu), nullptr);
    for (std::size_t i = 0; i < ids.size(); ++i) totals[i].Add(shares[i]);
  }
  return totals;
}

void DeviceRows::QueueNorms(std::span<const KeyId> ids, std::size_t gpu, Stream& stream,
                            Norms* out) {
  launcher_.Target(stream);
  launcher_.AddCopy(out, nullptr, ids.size() * sizeof(Norms));
  launcher_.Flush();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    for (const DeviceKey::Own& own : keys_[ids[i]].own) {
      if (own.gpu != gpu || own.shard.average() == nullptr || own.slice.size == 0) continue;
      if (ring_.offload) {
        launcher_.AddCopy(out + i, &own.notes.on_gpu->norms, sizeof(Norms));
      } else {
        launcher_.AddNorms(out + i, own.shard.average(), own.slice.size, DType::kFloat32);
      }
    }
  }
  launcher_.Flush();
}

}  // namespace gradkv
