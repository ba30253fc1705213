#include "client/runtime/grpc/server_note.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "common/core/memfd.h"

namespace gradkv {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNoteName = "gradkv-servers";
constexpr std::size_t kMostNoteBytes = std::size_t{1} << 20;

// A line for each server: its address, the rank that it runs in or -1, and its secret or "-".
void ReadNote(const fs::path& link, std::vector<Endpoint>& servers) {
  struct stat facts = {};
  const FileDescriptor file = OpenMemfd(link, kNoteName, facts);
  if (!file || facts.st_uid != geteuid()) return;
  std::string text(kMostNoteBytes, '\0');
  text.resize(std::max<ssize_t>(0, pread(file.get(), text.data(), text.size(), 0)));
  std::istringstream lines(text);
  int rank = 0;
  for (std::string address, secret; lines >> address >> rank >> secret;) {
    const auto same = [&](const Endpoint& other) { return other.address.text() == address; };
    if (std::ranges::any_of(servers, same)) continue;
    Endpoint& server = servers.emplace_back(Endpoint{wire::Address::Parse(address, "a worker")});
    if (rank < 0) continue;
    server.ranks = {rank};
    server.secret = secret;
  }
}

}  // namespace

FileDescriptor WriteServerNote(std::span<const Endpoint> servers) {
  std::string text;
  for (const Endpoint& server : servers) {
    text +=
        fmt::format("{} {} {}\n", server.address.text(),
                    server.in_worker() ? server.ranks.front() : -1, server.secret.value_or("-"));
  }
  FileDescriptor file = FileDescriptor::Open([] { return memfd_create(kNoteName, MFD_CLOEXEC); });
  if (file && write(file.get(), text.data(), text.size()) != std::ssize(text)) file.Close();
  return file;
}

std::vector<Endpoint> ReadServerNotes(std::optional<pid_t> only) {
  std::vector<Endpoint> servers;
  std::error_code error;
  const fs::path network = fs::read_symlink("/proc/self/ns/net", error);
  for (const fs::directory_entry& process : fs::directory_iterator("/proc", error)) {
    if (only && process.path().filename() != std::to_string(*only)) continue;
    if (fs::read_symlink(process.path() / "ns/net", error) != network) continue;
    for (fs::directory_iterator entry(process.path() / "fd", error);
         entry != fs::directory_iterator(); entry.increment(error)) {
      if (IsMemfd(entry->path(), kNoteName, error)) ReadNote(entry->path(), servers);
    }
  }
  return servers;
}

}  // namespace gradkv
