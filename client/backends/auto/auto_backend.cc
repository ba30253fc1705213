#include "client/backends/auto/auto_backend.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <set>
#include <sstream>
#include <utility>

#include "client/backends/device/device_backend.h"
#include "client/backends/device_hosts/grpc_peers.h"
#include "client/backends/distributed/distributed_backend.h"
#include "client/backends/local/local_backend.h"
#include "client/hosts/hosts.h"
#include "client/runtime/gpu_set.h"
#include "common/core/bytes.h"
#include "common/core/log.h"
#include "common/core/text.h"
#include "common/kernels/cpu/fused_pass.h"

namespace gradkv {
namespace {

struct Choice {
  bool device;
  std::string reason;
  bool too_large = false;
  bool faulty = false;  // The GPUs would have done, but for their driver or NCCL.
};

// The training has yet to allocate its gradients and activations, and NCCL its buffers.
std::size_t RoomOn(Gpu& gpu, bool with_nccl) {
  constexpr std::size_t kForNccl = std::size_t{1} << 30;
  const std::size_t free = gpu.FreeBytes();
  if (gpu.device().kind == Device::Kind::kHost) return free;  // An emulated one holds neither.
  return (free - std::min(free, with_nccl ? kForNccl : 0)) / 2;
}

// The GPUs that the user named, or else those that the first keys are on.
std::vector<std::string> GpusOf(const StoreOptions& options, std::span<const NewKey> keys) {
  if (!options.devices.empty()) return options.devices;
  std::set<std::string> names;
  for (const NewKey& key : keys) {
    for (const Device device : key.devices) {
      if (device.kind != Device::Kind::kHost) names.insert(DeviceName(device));
    }
  }
  return {names.begin(), names.end()};
}

// A line of the room on a worker's fullest GPU, and one of each GPU's UUID. Or why not, after
// "!" if that is the user's choice, and after "?" if it is a fault.
std::string Offer(const StoreOptions& options, std::span<const NewKey> keys) try {
  const std::vector<std::string> names = GpusOf(options, keys);
  if (names.empty()) return "!the tensors are on the host";
  const auto everywhere = [&](const NewKey& key) {
    return std::ranges::all_of(key.devices,
                               [](Device d) { return d.kind != Device::Kind::kHost; }) &&
           key.devices.size() == names.size();
  };
  if (options.devices.empty() && !std::ranges::all_of(keys, everywhere)) {
    return "!the keys are not all on the same GPUs";
  }
  GpuSet gpus;
  gpus.Open(names);
  const bool with_nccl = options.world_size > 1 || names.size() > 1;
  if (with_nccl) gpus.platform().LoadCollectives();
  std::size_t room = options.memory_limit.value_or(std::numeric_limits<std::size_t>::max());
  std::string uuids;
  for (const std::shared_ptr<Gpu>& gpu : gpus.named()) {
    gpu->LoadKernels();
    room = std::min(room, RoomOn(*gpu, with_nccl));
    uuids += '\n' + NcclIdentity(*gpu);
  }
  return std::to_string(room) + uuids;
} catch (const Error& error) {
  return '?' + std::string(error.what());
}

// Every rank works this out from the same offers.
Choice Choose(const std::vector<std::string>& offers, std::span<const NewKey> keys) {
  std::size_t room = std::numeric_limits<std::size_t>::max();
  std::set<std::string> uuids;
  for (std::size_t rank = 0; rank < offers.size(); ++rank) {
    if (const bool faulty = offers[rank].starts_with('?');
        faulty || offers[rank].starts_with('!')) {
      const std::string where = offers.size() > 1 ? fmt::format("on rank {} ", rank) : "";
      return {.device = false, .reason = where + offers[rank].substr(1), .faulty = faulty};
    }
    std::istringstream lines(offers[rank]);
    std::string line;
    std::getline(lines, line);
    room = std::min<std::size_t>(room, std::stoull(line));
    while (std::getline(lines, line)) {
      if (!uuids.insert(line).second) return {false, "two ranks share a GPU, which NCCL refuses"};
    }
  }
  std::vector<KeyCost> costs;
  for (const NewKey& key : keys) {
    const bool has_rule = !std::holds_alternative<Sum>(key.optimizer);
    costs.push_back(has_rule ? CostOf(key) : CostOf(key).WithRoomForAdam());
  }
  const auto gpus = static_cast<int>(uuids.size());
  const std::size_t each = FullestGpuBytes(costs, gpus, MostBlockBytes(room));
  return {each <= room,
          fmt::format(
              "the tensors are on {} GPU{}, and the shards need {} of the {} free for them on each",
              gpus, gpus == 1 ? "" : "s", FormatBytes(each), FormatBytes(room)),
          each > room};
}

// Whether these are a framework's weights, all on the one GPU that this worker would drive.
bool SuitOffload(const StoreOptions& options, std::span<const NewKey> keys) {
  const std::vector<std::string> names = GpusOf(options, keys);
  if (names.size() != 1) return false;
  const bool emulated = Lower(Trim(names[0])).starts_with("emu:");
  return std::ranges::all_of(keys, [&](const NewKey& key) {
    return !key.keeps_value && (emulated || key.value.device.kind != Device::Kind::kHost);
  });
}

// The first of these that only `distributed` takes.
std::optional<std::string_view> OptionForServers(const StoreOptions& options) {
  if (options.mode != "sync") return "async mode";
  if (!options.compression.empty() || options.compression_threshold) return "compression";
  if (options.host_sum) return "host_sum";
  if (options.colocate) return "colocate";
  return std::nullopt;
}

// Nothing says where the tensors are until the first Init. So it starts on the hosts, as `local` or
// `distributed`, which has nothing to hand over but the rule, and that comes with the keys.
class ChoosingBackend final : public Backend {
 public:
  // `options.spans_hosts` is set.
  ChoosingBackend(const StoreOptions& options, bool automatic)
      : options_(options),
        automatic_(automatic),
        across_hosts_(options.spans_hosts == true),
        first_(MakeOnHosts(automatic ? "auto" : "local", options)),
        current_(first_.get()) {
    if (!automatic) return;
    const bool may_use_gpus = !options.devices.empty() || CudaMayExist();
    const std::string_view own = OptionForServers(options).value_or(may_use_gpus ? "yes" : "no");
    const std::vector<std::string> answers = AllGather("create", own);
    const auto is_option = [](const std::string& each) { return each != "yes" && each != "no"; };
    if (const auto option = std::ranges::find_if(answers, is_option); option != answers.end()) {
      Settle({false, fmt::format("{} needs servers", *option)});
    } else if (std::ranges::count(answers, "no") > 0) {
      Settle({false, fmt::format("there is no GPU to use, so the CPU sums ({})", CpuTargetName())});
    }
  }

  void Init(std::span<const NewKey> keys) override {
    if (!decided_ && !keys.empty()) Decide(keys);
    current().Init(keys);
  }

  std::string chosen() override {
    const bool device = decided_ ? device_.load() : automatic_ && !options_.devices.empty();
    if (device) return "device";
    return across_hosts_ ? "distributed" : "local";
  }
  void Amend(NewKey& key) override { current().Amend(key); }

  std::vector<std::string> AllGather(std::string_view call, std::string_view message) override {
    return current().AllGather(call, message);
  }
  void SetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
               RuleChange change) override {
    current().SetRule(keys, optimizer, change);
  }
  void Broadcast(std::span<const Entry> entries) override { current().Broadcast(entries); }
  std::shared_ptr<Pending> Submit(Request request) override {
    return current().Submit(std::move(request));
  }
  std::shared_ptr<Pending> PushRows(const RowRequest& request) override {
    return current().PushRows(request);
  }
  void PullRows(std::span<const RowRequest> requests) override { current().PullRows(requests); }
  std::vector<Norms> AverageNorms(std::span<const KeyId> keys) override {
    return current().AverageNorms(keys);
  }
  void QueueAverageNorms(std::span<const KeyId> keys, const TensorView& out) override {
    current().QueueAverageNorms(keys, out);
  }
  void Drain() override { current().Drain(); }
  std::vector<KeyProgress> Progress(std::span<const KeyId> keys) override {
    return current().Progress(keys);
  }
  [[noreturn]] void Fail(const Error& cause) override {
    current().Fail(cause);
    throw cause;  // The compiler cannot know that a virtual call never returns.
  }
  BackendMemory& memory() override { return current().memory(); }
  void Close(bool haste) override {
    closed_ = true;
    current().Close(haste);
  }

 private:
  Backend& current() const { return *current_; }

  std::shared_ptr<Backend> MakeOnHosts(const std::string& name, const StoreOptions& options) const {
    return across_hosts_ ? MakeDistributedBackend(options) : MakeLocalBackend(name, options);
  }

  void Settle(const Choice& choice) {
    decided_ = true;
    if (!automatic_ || options_.rank != 0) return;
    const bool emulated = !options_.devices.empty() && !options_.devices[0].starts_with("cuda");
    Log().log(choice.faulty ? spdlog::level::warn : spdlog::level::info,
              R"(auto chose "{}": {}{}{})", chosen(),
              across_hosts_ ? "the job spans hosts, and " : "", choice.reason,
              emulated ? " (emulated)" : "");
  }

  void Decide(std::span<const NewKey> keys) {
    const bool may_offload =
        !across_hosts_ && !keys.front().keeps_value &&
        std::ranges::count(AllGather("init", SuitOffload(options_, keys) ? "yes" : "no"), "no") ==
            0;
    if (!automatic_ && !may_offload) {
      decided_ = true;
      return;
    }
    const Choice choice = Choose(AllGather("init", Offer(options_, keys)), keys);
    if (choice.device || choice.too_large) {
      StoreOptions options = options_;
      options.name += "/chosen";
      device_ = automatic_ && choice.device;
      if (automatic_ && !device_) options.memory_limit.reset();  // It was meant for the GPUs.
      if (may_offload && !device_) {
        second_ = MakeOffloadBackend(options, GpusOf(options_, keys).front());
      } else {
        options.devices = GpusOf(options_, keys);
        second_ = device_ ? MakeDeviceBackendAnywhere(options) : MakeOnHosts("local", options);
      }
      current_ = second_.get();
      first_->Close(/*haste=*/false);
      if (closed_) second_->Close(/*haste=*/false);  // Another thread closed the store meanwhile.
    } else if (!automatic_ && options_.rank == 0) {
      Log().log(choice.faulty ? spdlog::level::warn : spdlog::level::info,
                "each GPU will send whole gradients to the host: {}", choice.reason);
    }
    Settle(choice);
  }

  const StoreOptions options_;
  const bool automatic_;
  const bool across_hosts_;
  const std::shared_ptr<Backend> first_;
  std::shared_ptr<Backend> second_;
  std::atomic<Backend*> current_;
  std::atomic<bool> device_ = false;
  std::atomic<bool> decided_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace

std::shared_ptr<Backend> MakeAutoBackend(const StoreOptions& options) {
  StoreOptions known = options;
  known.spans_hosts = SpansHosts(options);
  return std::make_shared<ChoosingBackend>(known, /*automatic=*/true);
}

std::shared_ptr<Backend> MakeDeviceBackendAnywhere(const StoreOptions& options) {
  return SpansHosts(options) ? MakeDeviceBackendAcrossHosts(options) : MakeDeviceBackend(options);
}

std::shared_ptr<Backend> MakeLocalOrOffloadBackend(const StoreOptions& options) {
  StoreOptions known = options;
  known.spans_hosts = false;
  return std::make_shared<ChoosingBackend>(known, /*automatic=*/false);
}

}  // namespace gradkv
