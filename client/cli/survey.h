// What several servers say, and what it adds up to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/memory/report.h"
#include "gradkv/error.h"
#include "gradkv/v1/store.pb.h"

namespace gradkv::cli {

struct Answer {
  std::string address;
  v1::StatusReply status;  // Empty if there is an error.
  std::optional<Error> error;
};

// A job on all the servers that have a part of it. Bytes are summed, waits are merged, and rounds
// and staleness are the most on any server. `keys` and `server_index` are of one server alone.
struct WholeJob {
  v1::StatusReply::Job job;
  std::vector<std::size_t> servers;  // Indices into Survey::servers.
};

struct Survey {
  std::vector<Answer> servers;  // In the order asked.
  std::vector<WholeJob> jobs;
  v1::StatusReply::Memory memory;  // Sums, also of the peaks.
  std::uint64_t memory_limit = 0;
  std::optional<Imbalance> imbalance;  // Of the servers' totals.
};

Survey Combine(std::vector<Answer> answers);

// For people, and for programs. Both escape whatever text the servers sent.
std::string FormatText(const Survey& survey);
std::string FormatJson(const Survey& survey);

}  // namespace gradkv::cli
