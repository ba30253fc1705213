#pragma once

#include <fstream>
#include <string>

#include "client/diagnose/readings.h"

namespace gradkv::diagnose {

// Writes samples as nvidia-smi's CSV, which `gradkv mem` reads back.
class Recorder {
 public:
  // Replaces the file. Throws if it cannot be written, as does Add.
  explicit Recorder(const std::string& path);

  // Appends and flushes each GPU's last sample, with the present time.
  void Add(const Readings& readings);

 private:
  void Write(const std::string& text);

  std::string path_;
  std::ofstream file_;
};

}  // namespace gradkv::diagnose
