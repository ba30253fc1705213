#include "client/python/bindings/folders.h"

#include <optional>
#include <string>

#include "client/checkpoint/folder.h"
#include "client/checkpoint/path.h"
#include "client/python/bindings/arguments.h"
#include "client/python/bindings/gil.h"

namespace gradkv::python {
namespace {

nb::str ReadManifest(nb::handle folder) {
  const std::string path = ToPath(folder);
  std::string text;
  WithoutGil([&] { text = FormatManifest(SavedCheckpoint(path).manifest()); });
  return nb::str(text.data(), text.size());
}

nb::bytes Resolve(nb::handle folder) {
  const std::string path = ResolveFolder(ToPath(folder));
  return nb::bytes(path.data(), path.size());
}

// Makes the folder, and keeps other saves out of it until it is closed.
class LockedFolder {
 public:
  explicit LockedFolder(nb::handle path) : folder_(File::MakeFolder(ToPath(path))) {
    lock_.emplace(folder_);
  }

  void Sync() const {
    WithoutGil([this] { folder_.Sync(); });
  }
  void Close() { lock_.reset(); }

 private:
  File folder_;
  std::optional<FolderLock> lock_;
};

}  // namespace

void DefineFolders(nb::module_& module) {
  module.def("read_manifest", ReadManifest);
  module.def("resolve_folder", Resolve);
  nb::class_<LockedFolder>(module, "LockedFolder")
      .def(nb::init<nb::handle>())
      .def("sync", &LockedFolder::Sync)
      .def("close", &LockedFolder::Close);
}

}  // namespace gradkv::python
