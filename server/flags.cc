#include "server/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "common/core/bytes.h"
#include "common/core/decimal_flag.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/text.h"
#include "common/core/thread_pool.h"
#include "common/memory/host_memory.h"
#include "proto/token.h"

namespace gradkv::server {
namespace {

// The flags as they were typed. Empty text means that one was not given.
struct Typed {
  std::string listen, memory_limit, keepalive, metrics, config;
  std::string token_file, tls_cert, tls_key, tls_client_ca;
  int max_jobs = ServerOptions().max_jobs;
  int threads = ServerOptions().threads;
  bool insecure = false;
};

template <typename... Args>
Error BadInput(fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

void Declare(CLI::App& app, Typed& typed) {
  // An unset shell variable, as in --token-file "$FILE", must not turn a guard off.
  const auto filled = [](const std::string& value) { return value.empty() ? "it is empty" : ""; };
  const auto text = [&](const char* flag, const char* kind, std::string& value, const char* help) {
    return app.add_option(flag, value, help)->type_name(kind)->check(filled);
  };
  const auto count = [&](const char* flag, int& value, const char* help) {
    app.add_option(flag, value, help)
        ->option_text("N")
        ->transform(AsDecimal)
        ->check(CLI::Range(1, 4096));
  };
  app.get_help_ptr()->configurable(false);
  app.set_version_flag("--version", "gradkv-server " GRADKV_VERSION, "Print the version and exit");
  text("--listen", "HOST:PORT", typed.listen, "Default: 127.0.0.1:29600. Port 0 picks a free one");
  text("--memory-limit", "SIZE", typed.memory_limit,
       "For all jobs, as in 16GiB. Default: 80% of RAM or the cgroup's limit");
  count("--max-jobs", typed.max_jobs, "The most jobs at once. Default: 64");
  count("--threads", typed.threads, "For sums and updates. Default: one a core, up to 16");
  text("--keepalive", "SECONDS", typed.keepalive, "Until a silent worker is given up. Default: 30");
  text("--token-file", "FILE", typed.token_file,
       "What workers must have. Default: GRADKV_TOKEN or GRADKV_TOKEN_FILE");
  text("--tls-cert", "FILE", typed.tls_cert, "Turns TLS on, with this PEM certificate chain");
  text("--tls-key", "FILE", typed.tls_key, "The certificate's private key");
  text("--tls-client-ca", "FILE", typed.tls_client_ca,
       "Mutual TLS: workers need a certificate that this CA has signed");
  app.add_flag("--insecure", typed.insecure, "With no token, serve anyone who can connect");
  text("--metrics", "[HOST:]PORT", typed.metrics,
       "Serve Prometheus metrics at /metrics. Default host: 127.0.0.1");
  text("--config", "FILE", typed.config, "Lines such as memory-limit = \"16GiB\". Flags win")
      ->configurable(false);
  app.footer(
      "On loopback it serves this user alone, by a token that it keeps in ~/.config/gradkv/token.\n"
      "Beyond loopback it needs a token, mutual TLS or --insecure.\n"
      "It prints \"listening on HOST:PORT\" when ready, and stops on SIGTERM or SIGINT.");
}

std::vector<CLI::ConfigItem> ReadConfig(const std::string& path) {
  std::string text = wire::ReadSecret(path, "--config");
  if (text.find('\0') != std::string::npos) {
    throw BadInput("{} is UTF-16, as Windows PowerShell writes it, or not text. Save it as UTF-8.",
                   Quote(path));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::ranges::replace(text, '\r', '\n');
  // A no-break space comes with lines that were copied from a web page.
  for (std::size_t at = 0; (at = text.find("\xC2\xA0", at)) != std::string::npos;) {
    text.replace(at, 2, " ");
  }
  std::istringstream lines(text);
  // With no arrays, `16 GiB` and `[::1]:29600` are each one value, quoted or not.
  return CLI::ConfigBase().arrayBounds('\n', '\n')->from_config(lines);
}

// CLI11's own --config would take no underscores, and its errors would not name the file.
void ApplyConfig(CLI::App& app, const std::string& path) {
  std::set<std::string> seen;
  for (const CLI::ConfigItem& item : ReadConfig(path)) {
    if (!item.parents.empty() && item.inputs.empty()) {
      throw BadInput("{} has the section {}, but settings belong to none. Remove its heading.",
                     Quote(path), Quote(item.parents.front()));
    }
    std::string name = Lower(item.fullname());
    std::ranges::replace(name, '_', '-');
    CLI::Option* const option = app.get_option_no_throw("--" + name);
    if (option == nullptr || !option->get_configurable()) {
      throw BadInput(
          "{} has {}, which is not a setting. Write NAME = VALUE, with a name from --help and "
          "without its leading dashes.",
          Quote(path), Quote(item.fullname().substr(0, 100)));
    }
    if (item.inputs.size() > 1 || !seen.insert(name).second) {
      throw BadInput("{} sets {} twice. Keep one.", Quote(path), name);
    }
    if (!option->empty()) continue;
    const std::string& value = item.inputs.at(0);
    if (value.starts_with('"') || value.starts_with('\'')) {
      throw BadInput("{} leaves a quote open in {}. A # starts a comment, even within quotes.",
                     Quote(path), name);
    }
    try {
      option->add_result(value)->run_callback();
    } catch (const CLI::ParseError& error) {
      throw BadInput("{} has a bad value for {}. See --help.", Quote(path), error.what());
    }
  }
}

wire::Address FindListen(const Typed& typed) {
  if (!typed.listen.empty()) return wire::Address::Parse(typed.listen, "--listen");
  const std::string role = Lower(GetEnv("DMLC_ROLE").value_or(""));
  if (role != "server" && role != "scheduler") {
    return wire::Address::Parse(wire::kDefaultAddress, "the default address");
  }
  const std::optional<std::string> host = GetEnv("DMLC_PS_ROOT_URI");
  const std::optional<int> port = GetEnvInt("DMLC_PS_ROOT_PORT");
  if (!host || !port) {
    throw BadInput("DMLC_ROLE is {}, but {} is not set. Set it, or give --listen.", role,
                   host ? "DMLC_PS_ROOT_PORT" : "DMLC_PS_ROOT_URI");
  }
  return wire::Address::Parse(wire::Address{*host, *port}.text(),
                              "DMLC_PS_ROOT_URI:DMLC_PS_ROOT_PORT");
}

std::size_t FindMemoryLimit(const Typed& typed) {
  if (typed.memory_limit.empty()) return ServerOptions().memory_limit;
  const std::size_t limit = ParseBytes(typed.memory_limit, "--memory-limit");
  if (limit < 1024) {  // Such as 16 for 16GiB, or 0 for no limit.
    throw BadInput("--memory-limit is {}, in which no job fits. Give a unit, as in 16GiB.",
                   FormatBytes(limit));
  }
  if (const std::size_t total = TotalHostBytes(); limit > total) {
    Log().warn("--memory-limit is above the {} that this process may have, so it may be killed.",
               FormatBytes(total));
  }
  return limit;
}

std::string ReadPem(const std::string& path, std::string_view flag, std::string_view label) {
  std::string text = wire::ReadSecret(path, flag);
  if (text.find(fmt::format("{}-----", label)) == std::string::npos) {
    throw BadInput("{} names {}, which has no {} in PEM format.", flag, Quote(path), Lower(label));
  }
  return text;
}

std::optional<Tls> FindTls(const Typed& typed) {
  if (typed.tls_cert.empty() && typed.tls_key.empty() && typed.tls_client_ca.empty()) return {};
  if (typed.tls_cert.empty() || typed.tls_key.empty()) {
    throw BadInput("TLS needs both --tls-cert and --tls-key.");
  }
  Tls tls;
  tls.certificate = ReadPem(typed.tls_cert, "--tls-cert", "CERTIFICATE");
  tls.key = ReadPem(typed.tls_key, "--tls-key", "PRIVATE KEY");
  if (tls.key.find("ENCRYPTED") != std::string::npos) {
    throw BadInput("--tls-key names {}, which has a passphrase. `openssl pkey` removes it.",
                   Quote(typed.tls_key));
  }
  if (!typed.tls_client_ca.empty()) {
    tls.client_ca = ReadPem(typed.tls_client_ca, "--tls-client-ca", "CERTIFICATE");
  }
  return tls;
}

std::optional<wire::Address> FindMetrics(const Typed& typed) {
  if (typed.metrics.empty()) return std::nullopt;
  const bool bare = typed.metrics.find_first_not_of("0123456789") == std::string::npos;
  auto address = wire::Address::Parse((bare ? "127.0.0.1:" : "") + typed.metrics, "--metrics");
  if (!address.loopback()) {
    Log().warn("anyone who can reach {} can read the metrics, with the names of jobs.",
               address.text());
  }
  return address;
}

// Other users of the host can reach loopback, so even there it is open only if it is told to be.
void SetUpAccess(ServerOptions& options, bool insecure) {
  if (options.token && !options.tls && !options.listen.loopback()) {
    Log().warn("without TLS, tensors can be read in transit. Add --tls-cert and --tls-key.");
  }
  if (options.token || (options.tls && !options.tls->client_ca.empty())) return;
  if (insecure) {
    Log().warn("--insecure: anyone who can reach this server can read and change a job's weights.");
  } else if (options.listen.loopback()) {
    options.token = wire::MakeUserToken();
  } else {
    throw BadInput(
        "{} is beyond loopback, where anyone could read and change a job's weights.{} Give a token "
        "(--token-file or GRADKV_TOKEN) or mutual TLS (--tls-client-ca), or on a network that you "
        "trust, --insecure.",
        options.listen.text(), options.tls ? " TLS alone authenticates no worker." : "");
  }
}

}  // namespace

std::optional<Flags> ParseFlags(int argc, const char* const* argv) {
  CLI::App app("Sums gradients and runs the optimizer for gradkv's distributed backend.",
               "gradkv-server");
  Typed typed;
  Declare(app, typed);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const auto is_token = [](std::string_view word) {
      return word == "--token" || word.starts_with("--token=");
    };
    if (std::any_of(argv, argv + argc, is_token)) {  // CLI11's message would repeat the secret.
      throw BadInput(
          "there is no --token, as `ps` would show it. Use --token-file or GRADKV_TOKEN.");
    }
    throw BadInput("{}. See gradkv-server --help.", error.what());
  }
  if (!typed.config.empty()) ApplyConfig(app, typed.config);

  ServerOptions server;
  server.listen = FindListen(typed);
  server.memory_limit = FindMemoryLimit(typed);
  server.max_jobs = typed.max_jobs;
  server.threads = typed.threads;
  if (!typed.keepalive.empty()) {
    server.keepalive = wire::ParseKeepalive(typed.keepalive, "--keepalive");
  }
  server.token = wire::FindToken(typed.token_file);
  server.tls = FindTls(typed);
  SetUpAccess(server, typed.insecure);
  return Flags{std::move(server), FindMetrics(typed)};
}

}  // namespace gradkv::server
