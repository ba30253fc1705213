#include "client/cli/status.h"

#include <algorithm>
#include <future>
#include <iostream>

#include "client/backends/distributed/status.h"
#include "client/cli/survey.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::cli {
namespace {

std::vector<wire::Address> FindServers(const std::vector<std::string>& words) {
  const char* const source = words.empty() ? "GRADKV_SERVERS" : "the command line";
  std::string list = words.empty() ? GetEnv(source).value_or("") : "";
  for (const std::string& word : words) list += word + ',';
  std::ranges::replace_if(list, [](char c) { return c == ' ' || c == '\n'; }, ',');

  std::vector<wire::Address> servers;
  for (const std::string& text : SplitList(list)) {
    const wire::Address server = wire::Address::Parse(text, source);
    if (std::ranges::count(servers, server.text(), &wire::Address::text) > 0) {
      throw MakeError(ErrorCode::kInvalidArgument, "{} has {} twice. Name each server once.",
                      source, server.text());
    }
    servers.push_back(server);
  }
  if (servers.empty()) {
    throw Error(ErrorCode::kInvalidArgument,
                "no server is named. Give HOST:PORT, or set GRADKV_SERVERS.");
  }
  return servers;
}

Answer Ask(const wire::Address& server, std::chrono::duration<double> timeout) {
  Answer answer;
  answer.address = server.text();
  try {
    answer.status = FetchStatus(server, timeout);
  } catch (const Error& error) {
    answer.error = error;
  }
  return answer;
}

// All at once, so that dead servers cost one timeout between them.
std::vector<Answer> AskAll(const std::vector<wire::Address>& servers,
                           std::chrono::duration<double> timeout) {
  std::vector<std::future<Answer>> pending;
  for (const wire::Address& server : servers) {
    pending.push_back(std::async(std::launch::async, Ask, server, timeout));
  }
  std::vector<Answer> answers;
  for (std::future<Answer>& answer : pending) answers.push_back(answer.get());
  return answers;
}

}  // namespace

ExitStatus RunStatus(const StatusOptions& options) {
  if (!(options.timeout_seconds > 0 && options.timeout_seconds <= 1e6)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "--timeout is {}, but must be above 0 and at most 1000000 seconds.",
                    options.timeout_seconds);
  }
  const std::chrono::duration<double> timeout(options.timeout_seconds);
  const Survey survey = Combine(AskAll(FindServers(options.servers), timeout));
  std::cout << (options.json ? FormatJson(survey) : FormatText(survey));

  ExitStatus result = kDone;
  for (const Answer& answer : survey.servers) {
    if (!answer.error) continue;
    std::cerr << "gradkv: " << Printable(answer.error->what()) << '\n';
    result = kNoAnswer;
  }
  return result;
}

}  // namespace gradkv::cli
