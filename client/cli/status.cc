#include "client/cli/status.h"

#include <algorithm>
#include <future>
#include <iostream>
#include <map>

#include "client/cli/survey.h"
#include "client/runtime/grpc/server_note.h"
#include "client/runtime/grpc/status.h"
#include "common/core/error.h"
#include "common/core/server_list.h"
#include "common/core/text.h"

namespace gradkv::cli {
namespace {

std::vector<Endpoint> FindServers(const std::vector<std::string>& words, const char* source) {
  std::string list;
  for (const std::string& word : words) list += word + ',';

  std::vector<Endpoint> in_workers = ReadServerNotes();
  std::vector<Endpoint> servers;
  for (const std::string& text : words.empty() ? ServersInEnvironment() : SplitServers(list)) {
    const wire::Address address = wire::Address::Parse(text, source);
    const auto same = [&](const Endpoint& other) { return other.address.text() == address.text(); };
    if (std::ranges::any_of(servers, same)) {
      throw MakeError(ErrorCode::kInvalidArgument, "{} has {} twice. Name each server once.",
                      source, address.text());
    }
    const auto known = std::ranges::find_if(in_workers, same);
    servers.push_back(known == in_workers.end() ? Endpoint{address} : *known);
  }
  if (!servers.empty()) return servers;
  if (!in_workers.empty()) return in_workers;
  throw Error(ErrorCode::kInvalidArgument,
              "no server is named, and no job of yours on this host runs its own. Give a "
              "gradkv-server's HOST:PORT, or set GRADKV_SERVERS.");
}

Answer Ask(const Endpoint& server, std::chrono::duration<double> timeout) {
  Answer answer;
  answer.address = server.address.text();
  try {
    answer.status = FetchStatus(server, timeout);
  } catch (const Error& error) {
    answer.error = error;
  }
  return answer;
}

// All at once, so that dead servers cost one timeout between them.
std::vector<Answer> AskAll(const std::vector<Endpoint>& servers,
                           std::chrono::duration<double> timeout) {
  std::vector<std::future<Answer>> pending;
  for (const Endpoint& server : servers) {
    pending.push_back(std::async(std::launch::async, Ask, server, timeout));
  }
  std::vector<Answer> answers;
  for (std::future<Answer>& answer : pending) answers.push_back(answer.get());
  return answers;
}

// Its memory and jobs would count twice in the sums.
void RefuseOneServerTwice(const std::vector<Answer>& answers, const char* source) {
  std::map<std::uint64_t, std::string> addresses;
  for (const Answer& answer : answers) {
    if (answer.status.instance() == 0) continue;  // It did not say.
    const auto [first, fresh] = addresses.emplace(answer.status.instance(), answer.address);
    if (fresh) continue;
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} has one server twice, as {} and as {}. Name each once.", source,
                    first->second, answer.address);
  }
}

}  // namespace

ExitStatus RunStatus(const StatusOptions& options) {
  if (!(options.timeout_seconds > 0 && options.timeout_seconds <= 1e6)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "--timeout is {}, but must be above 0 and at most 1000000 seconds.",
                    options.timeout_seconds);
  }
  const std::chrono::duration<double> timeout(options.timeout_seconds);
  const char* const source = options.servers.empty() ? kServersVariable : "the command line";
  const Survey survey = Combine(AskAll(FindServers(options.servers, source), timeout));
  RefuseOneServerTwice(survey.servers, source);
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
