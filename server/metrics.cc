#include "server/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/core/error.h"
#include "gradkv/v1/store.pb.h"
#include "proto/convert.h"

namespace gradkv::server {
namespace {

using Job = v1::StatusReply::Job;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// One scrape's samples. A name that ends in _total is a counter, and any other a gauge.
class Page {
 public:
  void Add(const std::string& name, const char* help, double value, Labels labels = {}) {
    auto family = std::ranges::find(families_, name, &prometheus::MetricFamily::name);
    if (family == families_.end()) {
      const auto type = name.ends_with("_total") ? prometheus::MetricType::Counter
                                                 : prometheus::MetricType::Gauge;
      family = families_.insert(family, {name, help, type, {}});
    }
    prometheus::ClientMetric& sample = family->metric.emplace_back();
    sample.label = std::move(labels);
    sample.counter.value = sample.gauge.value = value;
  }

  void AddMemory(const std::string& name, const v1::StatusReply::Memory& memory,
                 const Labels& labels = {}) {
    const auto add = [&](const char* purpose, double bytes) {
      Labels all = labels;
      all.push_back({"purpose", purpose});
      Add(name, "Memory held, by purpose.", bytes, std::move(all));
    };
    add("weights", memory.weights());
    add("gradients", memory.gradients());
    add("optimizer_state", memory.optimizer_state());
    add("staging", memory.staging());
    add("cached", memory.cached());
  }

  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddServer(Page& page, const v1::StatusReply& status) {
  // Prometheus keeps the label "instance" for itself.
  page.Add("gradkv_build_info", "Always 1.", 1,
           {{"version", status.version()},
            {"protocol", std::to_string(status.protocol())},
            {"server_instance", wire::FormatId(status.instance())}});
  page.Add("gradkv_uptime_seconds", "Time since the server started.", status.uptime_seconds());
  page.AddMemory("gradkv_memory_bytes", status.memory());
  page.Add("gradkv_memory_peak_bytes", "The most memory held so far.", status.memory().peak());
  page.Add("gradkv_memory_limit_bytes", "--memory-limit.", status.memory_limit());
  page.Add("gradkv_jobs", "Jobs that are joining or running.", status.jobs_size());
  page.Add("gradkv_jobs_finished_total", "Jobs that ended well.", status.jobs_finished());
  page.Add("gradkv_jobs_failed_total", "Jobs that failed.", status.jobs_failed());
  page.Add("gradkv_received_bytes_total", "Bytes from workers.", status.received_bytes());
  page.Add("gradkv_sent_bytes_total", "Bytes to workers.", status.sent_bytes());
}

void AddJob(Page& page, const Job& job, const Labels& labels) {
  const auto present = [](const v1::StatusReply::Worker& worker) {
    return !worker.left() && !worker.joining();
  };
  page.Add("gradkv_job_workers", "Workers that have joined and not left.",
           std::ranges::count_if(job.workers(), present), labels);
  page.Add("gradkv_job_world_size", "Workers that the job needs.", job.world_size(), labels);
  if (job.min_workers() > 0 && job.server_index() == 0) {
    page.Add("gradkv_job_min_workers", "Members that an elastic job needs.", job.min_workers(),
             labels);
    page.Add("gradkv_job_departures_total", "Members that have gone.", job.departures(), labels);
    page.Add("gradkv_job_joins_total", "Workers that have joined it late.", job.joins(), labels);
    for (const v1::StatusReply::Worker& worker : job.workers()) {
      Labels ranked = labels;
      ranked.push_back({"rank", std::to_string(worker.rank())});
      page.Add("gradkv_job_member", "1 while that rank is a member.", present(worker) ? 1 : 0,
               ranked);
    }
  }
  page.Add("gradkv_job_rounds_total", "The most rounds that one key has finished here.",
           job.rounds(), labels);
  page.AddMemory("gradkv_job_memory_bytes", job.memory(), labels);
  page.Add("gradkv_job_longest_wait_seconds", "The age of the oldest wait for a worker, or 0.",
           job.waits().empty() ? 0 : job.waits(0).seconds(), labels);
  page.Add("gradkv_job_max_staleness",
           "In async mode, the most pushes by others between a worker's read and its push.",
           job.max_staleness(), labels);
  page.Add("gradkv_job_received_bytes_total", "Bytes from its workers.", job.received_bytes(),
           labels);
  page.Add("gradkv_job_sent_bytes_total", "Bytes to its workers.", job.sent_bytes(), labels);
}

class Collector : public prometheus::Collectable {
 public:
  explicit Collector(const Server& server) : server_(server) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const v1::StatusReply status = server_.Status();
    Page page;
    AddServer(page, status);
    std::map<Labels, int> seen;
    for (const Job& job : status.jobs()) {
      // Prometheus keeps the label "job" for itself.
      Labels labels = {{"job_name", job.job()},
                       {"store", job.name()},
                       {"attempt", wire::FormatId(job.attempt())}};
      // Jobs that are joining may have no attempt id yet, and two names may be escaped alike.
      if (const int copies = ++seen[labels]; copies > 1) {
        labels.back().value += fmt::format("-{}", copies);
      }
      AddJob(page, job, labels);
    }
    return page.Take();
  }

 private:
  const Server& server_;
};

}  // namespace

Metrics::Metrics(const Server& server, wire::Address listen)
    : address_(std::move(listen)), collector_(std::make_shared<Collector>(server)) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(address_.text());
  } catch (const std::runtime_error&) {  // Its text gives no cause.
    const bool ipv6 = address_.host.find(':') != std::string::npos;
    throw MakeError(ErrorCode::kUnavailable,
                    "could not serve metrics on {}: the port is in use or reserved, or the address "
                    "is not this host's.{} Choose another with --metrics.",
                    address_.text(), ipv6 ? " Debian's prometheus-cpp also cannot use IPv6." : "");
  }
  exposer_->RegisterCollectable(collector_);
  address_.port = exposer_->GetListeningPorts().at(0);
}

Metrics::~Metrics() = default;

}  // namespace gradkv::server
