#include "client/cli/bench.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "client/cli/bench_server.h"
#include "client/cli/bench_ways.h"
#include "client/cli/table.h"
#include "client/diagnose/plan/spelling.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/server_list.h"
#include "common/core/thread_pool.h"
#include "common/kernels/cpu/fused_pass.h"
#include "common/memory/host_memory.h"
#include "common/optim/optimizer.h"

namespace gradkv::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMostWorkers = 64;
constexpr int kMostRounds = 10000;

// A way, and what is known of it.
struct Timed {
  std::string backend;  // Empty for a floor.
  std::string memory;   // Where its tensors are: "shared", "ordinary" or "gpu".
  std::string label;
  std::unique_ptr<Way> way;
  const Timed* floor = nullptr;
  std::vector<double> ms = {};  // Sorted, once all are taken.

  double median() const { return (ms[(ms.size() - 1) / 2] + ms[ms.size() / 2]) / 2; }
};

struct Skipped {
  std::string backend;
  std::string reason;
};

void CheckRange(const char* flag, int value, int most) {
  if (value >= 1 && value <= most) return;
  throw MakeError(ErrorCode::kInvalidArgument, "{} is {}. Give a number from 1 to {}.", flag, value,
                  most);
}

// The ways take turns, so all hold their memory at once.
void CheckMemory(const Workload& work, bool own_server) {
  const auto workers = static_cast<std::size_t>(work.workers);
  const std::size_t state = work.state_arrays();
  const std::size_t tensors = 2 * 2 * workers;  // Gradients and weights, shared and ordinary.
  const std::size_t owned = (2 * (1 + state)) + state;  // By two `local` stores and the floor.
  const std::size_t staged = (2 * workers) + 5;  // With what gRPC has on the way, as measured.
  const std::size_t served = own_server ? 2 + state : 0;
  const std::size_t each = (tensors + owned + staged + served) * sizeof(float);
  const std::size_t available = AvailableHostBytes();
  const std::size_t most = available / 10 * 9 / each;
  if (work.parameters <= most) return;
  throw MakeError(
      ErrorCode::kResourceExhausted,
      "{} parameters need about {} of memory, which must be under 90% of the {} that is "
      "available. Give --params {} or fewer.",
      work.parameters, FormatBytes(work.parameters * each), FormatBytes(available),
      most >= 1'000'000 ? fmt::format("{}M", most / 1'000'000) : std::to_string(most));
}

// A store that is told its rank, size and job ignores a launcher, all but for its role.
void ForgetJobSettings(bool own_server) {
  unsetenv("DMLC_ROLE");
  unsetenv("GRADKV_SOCKET_DIR");
  if (!own_server) return;
  for (const char* const name : {"GRADKV_TOKEN", "GRADKV_TOKEN_FILE", "GRADKV_TLS_CA",
                                 "GRADKV_TLS_CERT", "GRADKV_TLS_KEY"}) {
    unsetenv(name);
  }
}

std::string Count(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

class Bench {
 public:
  // With no `servers`, it starts one.
  Bench(const Workload& work, std::vector<std::string> servers)
      : work_(work), servers_(std::move(servers)) {
    if (servers_.empty()) StartServer();
    const std::vector<Replica> ordinary = MakeOrdinaryReplicas(work);
    const Timed& floor = Add({"", "ordinary", "memory floor", MakeHostFloor(work, ordinary)});
    Add({"local", "shared", "local, the store's memory", MakeStoreWay(work, "local", NextOptions()),
         &floor});
    Add({"local", "ordinary", "local, ordinary memory",
         MakeStoreWay(work, "local", NextOptions(), ordinary), &floor});
    if (!servers_.empty()) AddDistributed(ordinary, floor);
    AddDevice();
  }

  // The ways take turns, so that a change in the machine's load falls on all alike.
  void Run(int rounds) {
    for (Timed& timed : ways_) timed.way->Round();  // The first faults the pages in.
    for (int round = 0; round < rounds; ++round) {
      for (Timed& timed : ways_) {
        const auto start = std::chrono::steady_clock::now();
        timed.way->Round();
        const auto time = std::chrono::steady_clock::now() - start;
        timed.ms.push_back(std::chrono::duration<double, std::milli>(time).count());
      }
    }
    for (Timed& timed : ways_) {
      timed.way->Check();
      std::ranges::sort(timed.ms);
    }
  }

  std::string FormatText() const {
    std::vector<Row> rows = {{"ms a round", "median", "fastest", "slowest", "times the floor"}};
    for (const Timed& timed : ways_) {
      Row& row = rows.emplace_back(Row{timed.label});
      for (const double ms : {timed.median(), timed.ms.front(), timed.ms.back()}) {
        row.push_back(fmt::format("{:.2f}", ms));
      }
      if (timed.floor == nullptr) continue;
      row.push_back(fmt::format("{:.2f}", timed.median() / timed.floor->median()));
    }
    std::string text = fmt::format(
        "Exchange and update of {} of float32 in {}, with {}.\n"
        "{} with {} each ({}), {}. The results are checked.\n\n{}",
        FormatBytes(work_.parameters * sizeof(float)), Count(work_.keys(), "key"),
        Describe(work_.optimizer), Count(work_.workers, "worker"),
        Count(ThreadsPerWorker(work_.workers), "thread"), CpuTargetName(),
        Count(ways_.front().ms.size(), "round"), FormatTable(rows));
    if (!skipped_.empty()) text += '\n';
    for (const auto& [backend, reason] : skipped_) {
      text += fmt::format("{} was not timed: {}\n", backend, Printable(reason));
    }
    return text;
  }

  std::string FormatJson() const {
    const auto spread = [](const Timed& timed) {
      return Json{{"median", timed.median()}, {"min", timed.ms.front()}, {"max", timed.ms.back()}};
    };
    Json json = {{"parameters", work_.parameters},
                 {"keys", work_.keys()},
                 {"optimizer", Describe(work_.optimizer)},
                 {"threads_per_worker", ThreadsPerWorker(work_.workers)},
                 {"instructions", CpuTargetName()},
                 {"rounds", ways_.front().ms.size()},
                 {"servers", servers_},
                 {"results", Json::array()},
                 {"skipped", Json::array()}};
    for (const Timed& timed : ways_) {
      if (timed.floor == nullptr) continue;
      json["results"].push_back({{"backend", timed.backend},
                                 {"memory", timed.memory},
                                 {"replicas", timed.way->replicas().size()},
                                 {"ms", spread(timed)},
                                 {"floor_ms", spread(*timed.floor)}});
    }
    for (const auto& [backend, reason] : skipped_) {
      json["skipped"].push_back({{"backend", backend}, {"reason", Printable(reason)}});
    }
    return json.dump(2) + '\n';
  }

 private:
  const Timed& Add(Timed timed) { return ways_.emplace_back(std::move(timed)); }

  StoreOptions NextOptions() const { return {.job = job_, .name = std::to_string(ways_.size())}; }

  void StartServer() try {
    own_server_ = StartOwnServer();
    servers_ = {own_server_.address};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;
    skipped_.push_back({"distributed", error.what()});
  }

  void AddDistributed(const std::vector<Replica>& ordinary, const Timed& floor) {
    StoreOptions options = NextOptions();
    options.servers = servers_;
    options.host_sum = true;  // As when a launcher puts several workers on a host.
    const std::string where = own_server_.process ? "loopback" : Count(servers_.size(), "server");
    Add({"distributed", "ordinary", "distributed, " + where,
         MakeStoreWay(work_, "distributed", options, ordinary), &floor});
  }

  void AddDevice() try {
    StoreOptions options = NextOptions();
    const int gpus = std::min(OpenCuda()->Count(), static_cast<int>(kMaxDevices));
    for (int i = 0; i < gpus; ++i) options.devices.push_back(fmt::format("cuda:{}", i));
    std::unique_ptr<Way> way = MakeStoreWay(work_, "device", options);
    const Timed& floor = Add({"", "gpu", "GPU floor, one copy", MakeGpuFloor(way->replicas())});
    Add({"device", "gpu", "device, " + Count(gpus, "GPU"), std::move(way), &floor});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable && error.code() != ErrorCode::kResourceExhausted) {
      throw;
    }
    skipped_.push_back({"device", error.what()});
  }

  const Workload work_;
  const std::string job_ = fmt::format("gradkv-bench-{:08x}", std::random_device()());
  std::vector<std::string> servers_;
  OwnServer own_server_;  // It outlives the stores.
  std::deque<Timed> ways_;
  std::vector<Skipped> skipped_;
};

}  // namespace

ExitStatus RunBench(const BenchOptions& options) {
  CheckRange("--workers", options.workers, kMostWorkers);
  CheckRange("--rounds", options.rounds, kMostRounds);
  const Workload work{diagnose::ParseParameterCount(options.params),
                      diagnose::ParseOptimizerName(options.optimizer, /*master_weights=*/false),
                      options.workers};
  const std::vector<std::string> servers = SplitServers(options.servers.value_or(""));
  if (options.servers && servers.empty()) {
    throw Error(ErrorCode::kInvalidArgument,
                "--servers is empty. Give HOST:PORT, or leave it out.");
  }
  CheckMemory(work, servers.empty());
  ForgetJobSettings(servers.empty());

  Bench bench(work, servers);
  bench.Run(options.rounds);
  std::cout << (options.json ? bench.FormatJson() : bench.FormatText());
  return kDone;
}

}  // namespace gradkv::cli
