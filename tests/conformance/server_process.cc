#include "server_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <system_error>

namespace gradkv::conformance {
namespace {

// Cut short if the writer ends or falls silent.
std::string ReadLine(int descriptor) {
  constexpr int kTimeoutMs = 30'000;
  std::string line;
  pollfd readable{.fd = descriptor, .events = POLLIN, .revents = 0};
  for (char c = 0; poll(&readable, 1, kTimeoutMs) == 1 && read(descriptor, &c, 1) == 1;) {
    if (c == '\n') break;
    line += c;
  }
  return line;
}

}  // namespace

ServerProcess::ServerProcess(const std::vector<std::string>& flags) {
  const char* const copied = std::getenv("GRADKV_TEST_SERVER");  // On a machine without the build.
  const std::string program = copied != nullptr ? copied : GRADKV_SERVER_PROGRAM;
  std::vector<std::string> words = {program, "--listen", "127.0.0.1:0"};
  words.insert(words.end(), flags.begin(), flags.end());
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category());
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    setenv("GRADKV_LOG", "error", /*replace=*/0);  // Many tests fail a job on purpose.
    execv(arguments.front(), arguments.data());
    _exit(127);
  }
  close(ends[1]);
  output_ = ends[0];

  constexpr std::string_view kReady = "listening on ";
  const std::string line = ReadLine(output_);
  if (!line.starts_with(kReady)) {
    Stop();
    throw std::runtime_error(program + " did not start. It printed \"" + line + "\".");
  }
  address_ = line.substr(kReady.size());
}

ServerProcess::~ServerProcess() { Stop(); }

std::optional<int> ServerProcess::Ending() const {
  siginfo_t ending = {};
  waitid(P_PID, static_cast<id_t>(pid_), &ending, WEXITED | WNOHANG | WNOWAIT);
  return ending.si_pid == 0 ? std::nullopt : std::optional(ending.si_status);
}

void ServerProcess::Stop() const {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(output_);
}

}  // namespace gradkv::conformance
