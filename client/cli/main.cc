// The gradkv program. CLI11 is slow to compile, so only this file includes it: each command has a
// header with a plain struct of options and a function that runs it.
#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <memory>

#include "client/cli/exit_status.h"
#include "client/cli/status.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::cli {
namespace {

void AddStatus(CLI::App& app, ExitStatus& result) {
  const auto options = std::make_shared<StatusOptions>();
  CLI::App& command = *app.add_subcommand(
      "status", "Show servers' jobs, who is being waited for, memory and its balance");
  command
      .add_option("servers", options->servers,
                  "Parted by spaces or commas. Default: GRADKV_SERVERS")
      ->type_name("HOST:PORT");
  command.add_flag("--json", options->json, "Print JSON");
  command
      .add_option("--timeout", options->timeout_seconds, "For each server to answer. Default: 5")
      ->type_name("SECONDS");
  command.footer(
      "Like a worker, it reads GRADKV_TOKEN or GRADKV_TOKEN_FILE, GRADKV_TLS_CA, GRADKV_TLS_CERT\n"
      "and GRADKV_TLS_KEY. It exits with 2 if any server does not answer.");
  command.callback([options, &result] { result = RunStatus(*options); });
}

ExitStatus Run(int argc, const char* const* argv) {
  CLI::App app("Tools for gradkv, a key-value store that sums gradients.", "gradkv");
  app.set_version_flag("--version", "gradkv " GRADKV_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);
  ExitStatus result = kDone;
  AddStatus(app, result);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return kDone;
  } catch (const CLI::ParseError& error) {
    throw MakeError(ErrorCode::kInvalidArgument, "{}. See --help.", error.what());
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kNoAnswer;
  }
  if (!std::cout.flush()) throw Error(ErrorCode::kInternal, "could not write to standard output.");
  return result;
}

}  // namespace
}  // namespace gradkv::cli

int main(int argc, char** argv) {
  try {
    return gradkv::cli::Run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "gradkv: " << gradkv::Printable(error.what()) << '\n';
    return gradkv::cli::kNoAnswer;
  }
}
