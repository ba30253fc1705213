// What the fuzz targets share.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <string_view>

namespace gradkv::fuzz {

// Each target defines it. An exception that escapes is a finding, like a crash.
void Try(std::string_view input);

inline void Require(bool holds, std::string_view promise, std::string_view evidence = "") {
  if (holds) return;
  std::cerr << "Broken: " << promise << '\n' << evidence << '\n';
  std::abort();
}

// A folder of this process's own, which goes when the process ends well.
inline const std::filesystem::path& Scratch() {
  static const struct Folder {
    Folder() {
      std::string name = std::filesystem::temp_directory_path() / "gradkv-fuzz-XXXXXX";
      Require(mkdtemp(name.data()) != nullptr, "there is room for a folder");
      path = name;
    }
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }
    std::filesystem::path path;
  } folder;
  return folder.path;
}

inline void WriteFile(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::remove(path);  // ext4 would write a truncated file out to the disk.
  std::ofstream file(path, std::ios::binary);
  Require(!(file << bytes << std::flush).fail(), "there is room for a file");
}

}  // namespace gradkv::fuzz
