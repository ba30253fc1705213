#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace gradkv::conformance {

// A gradkv-server on a free loopback port. It dies with the thread that started it.
class ServerProcess {
 public:
  // Returns once it listens. Throws if it does not.
  explicit ServerProcess(const std::vector<std::string>& flags);
  ~ServerProcess();
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  const std::string& address() const { return address_; }
  pid_t pid() const { return pid_; }

  // Its exit status, or the signal that ended it. Nothing while it runs.
  std::optional<int> Ending() const;

 private:
  void Stop() const;

  pid_t pid_ = -1;
  int output_ = -1;
  std::string address_;
};

}  // namespace gradkv::conformance
