#include "client/cli/bench_server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "common/core/error.h"

namespace gradkv::cli {
namespace {

constexpr const char* kProgram = "gradkv-server";
constexpr std::string_view kReady = "listening on ";
constexpr std::string_view kAbsent = "absent";
constexpr int kStartSeconds = 30;

[[noreturn]] void BecomeServer(pid_t parent, int output) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  dup2(output, STDOUT_FILENO);
  setenv("GRADKV_LOG", "error", /*overwrite=*/0);
  std::error_code unknown;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", unknown).replace_filename(kProgram);
  for (const char* const program : {beside.c_str(), kProgram}) {
    execlp(program, program, "--listen", "127.0.0.1:0", nullptr);
  }
  _exit(write(STDOUT_FILENO, kAbsent.data(), kAbsent.size()) < 0 ? 1 : 127);
}

class Child {
 public:
  Child() {
    std::array<int, 2> ends = {};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw SystemError("start gradkv-server");
    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ < 0) throw SystemError("start gradkv-server");
    if (pid_ == 0) BecomeServer(parent, ends[1]);
    close(ends[1]);
    output_ = ends[0];
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    kill(pid_, SIGKILL);  // It keeps nothing that a gentler end would save.
    waitpid(pid_, nullptr, 0);
    close(output_);
  }

  // As much of it as comes before the child ends or falls silent.
  std::string FirstLine() const {
    constexpr std::size_t kLongest = 256;
    std::string line;
    pollfd readable = {.fd = output_, .events = POLLIN, .revents = 0};
    for (char next = 0; line.size() < kLongest && poll(&readable, 1, kStartSeconds * 1000) > 0 &&
                        read(output_, &next, 1) == 1 && next != '\n';) {
      line += next;
    }
    return line;
  }

 private:
  pid_t pid_ = 0;
  int output_ = -1;
};

}  // namespace

OwnServer StartOwnServer() {
  const auto child = std::make_shared<Child>();
  const std::string line = child->FirstLine();
  if (line.starts_with(kReady)) return {line.substr(kReady.size()), child};
  throw MakeError(ErrorCode::kUnavailable, "{} {}, or give --servers.", kProgram,
                  line == kAbsent ? "is not beside this program or on the PATH. Install it"
                                  : "did not start. Run it by hand to see why");
}

}  // namespace gradkv::cli
