// Standard output, for a report that is shown once or again and again.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "client/diagnose/report/report.h"

namespace gradkv::cli {

// From the terminal's width, the locale, NO_COLOR and TERM.
diagnose::TextStyle ChooseStyle();

// Shows frames until it is told to stop: by Ctrl-C, SIGTERM, a hang-up or the reader's going.
// It takes those signals for the rest of the process's life, so there may be only one.
class Screen {
 public:
  using Frame = std::function<std::string(const diagnose::TextStyle&)>;

  // With `redraw` and a terminal that can, each frame replaces the last. Otherwise they follow.
  explicit Screen(bool redraw);
  ~Screen();  // Puts the terminal back as it was.
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;

  void Show(Frame frame);

  // False if it was told to stop. Meanwhile it follows the terminal's size, and Ctrl-Z.
  bool WaitUntil(std::chrono::steady_clock::time_point deadline);

  // Leaves the last frame, whole, where it can be scrolled back to.
  void Close();

 private:
  void Draw();

  const bool redraw_;
  Frame frame_;
};

}  // namespace gradkv::cli
