#include "client/checkpoint/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "common/core/error.h"

namespace gradkv {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".gradkv-lock";
constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY;
constexpr std::uint64_t kMostUnwrittenBytes = std::uint64_t{32} << 20;

// Reads errno.
Error FileError(std::string_view action, const fs::path& path) {
  const int number = errno;
  const auto make = [&](ErrorCode code, std::string_view fix) {
    return MakeError(code, "could not {} {}: {}. {}.", action, Quote(path.native()),
                     std::generic_category().message(number), fix);
  };
  switch (number) {
    case ENOSPC:
    case EDQUOT:
      return make(ErrorCode::kResourceExhausted,
                  "Free some space: the disk needs room for the new checkpoint beside the old");
    case EFBIG:
      return make(ErrorCode::kResourceExhausted, "Raise `ulimit -f`, or use another file system");
    case EMFILE:
    case ENFILE:
      return make(ErrorCode::kResourceExhausted, "Raise `ulimit -n`");
    case EACCES:
    case EPERM:
    case EROFS:
      return make(ErrorCode::kPermissionDenied, "Give rank 0 access, or choose another folder");
    case ENOENT:
    case ENOTDIR:
    case EEXIST:
    case ELOOP:
    case ENAMETOOLONG:
      return make(ErrorCode::kInvalidArgument, "Pass the path of a folder on rank 0's host");
    default:
      return make(ErrorCode::kInternal, "Check the disk");
  }
}

template <typename Call>
auto Uninterrupted(const Call& call) {
  while (true) {
    if (const auto result = call(); result >= 0 || errno != EINTR) return result;
  }
}

FileDescriptor OpenAt(int folder, const char* name, int flags) {
  return FileDescriptor::Open(
      [&] { return Uninterrupted([&] { return openat(folder, name, flags | O_CLOEXEC, 0666); }); });
}

bool Unsupported(int number) { return number == EINVAL || number == ENOSYS || number == ENOTSUP; }

}  // namespace

FileDescriptor File::OpenEntry(const std::string& name, int flags) const {
  return OpenAt(descriptor_.get(), name.c_str(), flags);
}

std::optional<File> File::OpenFolder(const fs::path& path) {
  if (FileDescriptor opened = OpenAt(AT_FDCWD, path.c_str(), kFolderFlags)) {
    return File(std::move(opened), path);
  }
  if (errno == ENOENT) return std::nullopt;
  throw FileError("open the folder", path);
}

std::optional<File> File::Open(const std::string& name) const {
  const fs::path path = path_ / name;
  FileDescriptor opened =
      OpenEntry(name, O_RDONLY | O_NONBLOCK);  // Or a pipe would block for good.
  if (!opened && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
  struct stat status = {};
  if (!opened || fstat(opened.get(), &status) != 0) throw FileError("open", path);
  if (!S_ISREG(status.st_mode)) {
    throw MakeError(ErrorCode::kDataLoss, "{} is not a regular file.", Quote(path.native()));
  }
  return File(std::move(opened), path);
}

File File::MakeFolder(const fs::path& path) {
  if (std::optional<File> folder = OpenFolder(path)) return std::move(*folder);
  if (!path.has_filename()) return MakeFolder(path.parent_path());
  if (path == ".") throw FileError("open the folder", path);
  const File parent = MakeFolder(path.has_parent_path() ? path.parent_path() : ".");
  File folder = parent.CreateFolder(path.filename());
  folder.path_ = path;
  parent.Sync();
  return folder;
}

File File::CreateFolder(const std::string& name) const {
  const fs::path path = path_ / name;
  if (Uninterrupted([&] { return mkdirat(descriptor_.get(), name.c_str(), 0777); }) == 0 ||
      errno == EEXIST) {
    if (FileDescriptor opened = OpenEntry(name, kFolderFlags)) return {std::move(opened), path};
  }
  throw FileError("make the folder", path);
}

File File::Create(const std::string& name) const {
  const fs::path path = path_ / name;
  FileDescriptor opened = OpenEntry(name, O_WRONLY | O_CREAT | O_EXCL);
  if (!opened) throw FileError("create", path);
  return {std::move(opened), path};
}

std::string File::Name() const { return Quote(path_.native()); }

std::uint64_t File::Size() const {
  struct stat status = {};
  if (fstat(descriptor_.get(), &status) != 0) throw FileError("read", path_);
  return static_cast<std::uint64_t>(status.st_size);
}

void File::Read(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = Uninterrupted([&] {
      return pread(descriptor_.get(), into.data(), into.size(), static_cast<off_t>(offset));
    });
    if (count < 0) throw FileError("read", path_);
    if (count == 0) throw MakeError(ErrorCode::kDataLoss, "{} shrank while it was read.", Name());
    into = into.subspan(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

// A disk that fills first gives a short count, with no error.
void File::Append(std::span<const std::byte> bytes) {
  const int file = descriptor_.get();
  const auto begin = static_cast<off_t>(appended_);
  appended_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t count = Uninterrupted([&] { return write(file, bytes.data(), bytes.size()); });
    if (count < 0) throw FileError("write", path_);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  sync_file_range(file, begin, 0, SYNC_FILE_RANGE_WRITE);
  if (appended_ <= kMostUnwrittenBytes) return;
  // The kernel reports a failed write once only, so it must be heard here.
  const auto settled = static_cast<off_t>(appended_ - kMostUnwrittenBytes);
  if (sync_file_range(file, 0, settled, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 && !Unsupported(errno) &&
      errno != EINTR && errno != EPERM) {
    throw FileError("write", path_);
  }
}

void File::Sync() const {
  if (Uninterrupted([&] { return fsync(descriptor_.get()); }) != 0 && !Unsupported(errno)) {
    throw FileError("write", path_);
  }
}

std::vector<std::string> File::List() const {
  const int copy =
      Uninterrupted([&] { return openat(descriptor_.get(), ".", kFolderFlags | O_CLOEXEC); });
  const auto close_folder = [](DIR* open) { closedir(open); };
  const std::unique_ptr<DIR, decltype(close_folder)> folder(copy < 0 ? nullptr : fdopendir(copy));
  if (!folder) throw FileError("list", path_);
  std::vector<std::string> names;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own.
  while (const dirent* const entry = readdir(folder.get())) names.emplace_back(entry->d_name);
  return names;
}

void File::MoveInto(const File& folder, const std::string& name) const {
  const auto move = [&] {
    return renameat(descriptor_.get(), name.c_str(), folder.descriptor_.get(), name.c_str());
  };
  if (Uninterrupted(move) != 0) throw FileError("replace", folder.path_ / name);
}

void File::RemoveFolder(const std::string& name,
                        std::span<const std::string> files) const noexcept {
  const FileDescriptor folder = OpenEntry(name, kFolderFlags | O_NOFOLLOW);
  if (!folder) return;
  for (const std::string& file : files) unlinkat(folder.get(), file.c_str(), 0);
  unlinkat(descriptor_.get(), name.c_str(), AT_REMOVEDIR);
}

// A holder removes the file as it ends, so a lock counts only on the file that has the name now.
FolderLock::FolderLock(const File& folder) : folder_(folder) {
  struct stat held = {};
  struct stat named = {};
  do {
    file_ = folder.OpenEntry(kLockFile, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (!file_ || fstat(file_.get(), &held) != 0) throw FileError("write to", folder.path_);
    // Some network file systems have no locks, and there a save goes ahead without one.
    if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw MakeError(ErrorCode::kFailedPrecondition,
                      "another save is writing to {}. Give each store a folder of its own.",
                      folder.Name());
    }
  } while (fstatat(folder.descriptor_.get(), kLockFile, &named, AT_SYMLINK_NOFOLLOW) == 0
               ? named.st_ino != held.st_ino
               : errno == ENOENT);
}

FolderLock::~FolderLock() { unlinkat(folder_.descriptor_.get(), kLockFile, 0); }

}  // namespace gradkv
