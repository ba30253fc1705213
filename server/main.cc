// gradkv-server. Exits with 0 once asked to stop, and with 2 if it cannot start.
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <sys/resource.h>

#include <csignal>
#include <exception>
#include <iostream>
#include <optional>

#include "common/core/bytes.h"
#include "common/core/log.h"
#include "common/core/text.h"
#include "common/trace/trace.h"
#include "server/flags.h"
#include "server/metrics.h"
#include "server/server.h"

namespace gradkv::server {
namespace {

// Each worker takes a descriptor, and one job may have as many as the usual soft limit.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Threads inherit the mask, so this must come before the first of them.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void LogSettings(const ServerOptions& options) {
  const char* const transport = !options.tls                     ? "no TLS"
                                : options.tls->client_ca.empty() ? "TLS"
                                                                 : "mutual TLS";
  Log().info("gradkv-server {}: memory limit {}, max jobs {}, threads {}, keepalive {:g} s, {}, {}",
             GRADKV_VERSION, FormatBytes(options.memory_limit), options.max_jobs, options.threads,
             options.keepalive.count(), options.token ? "a token" : "no token", transport);
}

void Serve(const Flags& flags) {
  const sigset_t stop_signals = BlockStopSignals();
  std::signal(SIGPIPE, SIG_IGN);  // Losing the reader of the log must not end the jobs.
  RaiseDescriptorLimit();

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const Server server(flags.server);
  std::optional<Metrics> metrics;
  if (flags.metrics) metrics.emplace(server, *flags.metrics);
  trace::BecomeServer(server.address().text());
  LogSettings(flags.server);
  std::cout << "listening on " << server.address().text() << '\n';
  if (metrics) std::cout << "metrics on " << metrics->address().text() << '\n';
  std::cout.flush();

  int received = 0;
  sigwait(&stop_signals, &received);
  Log().info("stopping on {}", received == SIGINT ? "SIGINT" : "SIGTERM");
}

}  // namespace
}  // namespace gradkv::server

int main(int argc, char** argv) {
  try {
    if (const auto flags = gradkv::server::ParseFlags(argc, argv)) gradkv::server::Serve(*flags);
    return 0;
  } catch (const std::exception& error) {
    // Not through the log, which GRADKV_LOG can turn off.
    std::cerr << "gradkv-server: " << gradkv::Printable(error.what()) << '\n';
    return 2;
  }
}
