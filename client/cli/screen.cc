#include "client/cli/screen.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <thread>
#include <utility>

#include "client/cli/exit_status.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::cli {
namespace {

// The terminal's second screen, with no cursor. Lines that are too long are cut, not wrapped.
constexpr std::string_view kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";
constexpr unsigned kSecondsToStop = 5;

std::atomic<bool> stopped = false;
std::atomic<bool> resized = false;
std::atomic<bool> suspended = false;
std::atomic<bool> entered = false;

// Safe in a signal handler.
bool WriteAll(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(fd, text.data(), text.size());
    if (written < 0 && (errno != EINTR || stopped)) return false;
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

void Print(std::string_view text) {
  if (WriteAll(STDOUT_FILENO, text) || stopped) return;
  throw SystemError("write to standard output");
}

void Leave() {
  if (entered.exchange(false)) WriteAll(STDOUT_FILENO, kLeave);
}

void OnSignal(int number) {
  if (number == SIGWINCH) {
    resized = true;
  } else if (number == SIGTSTP) {
    suspended = true;
  } else if (number == SIGALRM) {
    // A call to a wedged driver may never return, and Ctrl-C must work all the same.
    Leave();
    WriteAll(STDERR_FILENO, "gradkv: stopped, but the driver or the output is stuck.\n");
    _exit(kNoAnswer);
  } else if (!stopped.exchange(true)) {
    alarm(kSecondsToStop);
  }
}

void Take(int number) {
  struct sigaction action = {};
  sigaction(number, nullptr, &action);
  if (number == SIGHUP && action.sa_handler == SIG_IGN) return;  // As under nohup.
  action = {};
  action.sa_handler = OnSignal;
  sigaction(number, &action, nullptr);
}

bool IsCapableTerminal() { return isatty(STDOUT_FILENO) == 1 && GetEnv("TERM") != "dumb"; }

winsize TerminalSize() {  // Zeros, if there is none.
  winsize size = {};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  return size;
}

bool IsLocaleUtf8() {
  for (const char* const name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    if (const auto value = GetEnv(name)) return Lower(*value).find("utf") != std::string::npos;
  }
  return false;
}

}  // namespace

diagnose::TextStyle ChooseStyle() {
  constexpr std::size_t kWidest = 120;  // Longer lines of prose are hard to read.
  diagnose::TextStyle style;
  // The last column stays free, since terminals differ on what follows a full line.
  if (const std::size_t columns = TerminalSize().ws_col; columns > 0) {
    style.width = std::min(columns - 1, kWidest);
  }
  style.colour = IsCapableTerminal() && !GetEnv("NO_COLOR");
  style.unicode = IsLocaleUtf8();
  return style;
}

Screen::Screen(bool redraw) : redraw_(redraw && IsCapableTerminal()) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGALRM}) Take(number);
  if (!redraw_) return;
  for (const int number : {SIGWINCH, SIGTSTP}) Take(number);
}

Screen::~Screen() {
  Leave();
  stopped = true;  // So that a late signal sets no alarm, to cut short what is written next.
  alarm(0);
}

void Screen::Show(Frame frame) {
  frame_ = std::move(frame);
  if (redraw_) {
    Draw();
  } else {
    Print(frame_(ChooseStyle()));
  }
}

void Screen::Draw() {
  const std::size_t known_rows = TerminalSize().ws_row;
  const std::size_t rows = known_rows > 0 ? known_rows - 1 : 23;  // The last is for the hint.
  diagnose::TextStyle style = ChooseStyle();
  std::string text = frame_(style);
  if (std::cmp_greater(std::ranges::count(text, '\n'), rows)) {
    style.processes = false;
    text = frame_(style);
  }

  // Each line is drawn over the old one, since to clear the screen first would flicker.
  std::string out = entered.exchange(true) ? "" : std::string(kEnter);
  out += "\x1b[H";
  std::string_view rest = text;
  for (std::size_t row = 0; row < rows && !rest.empty(); ++row) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    out += fmt::format("{}\x1b[K\n", line);
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  out += style.processes ? "Ctrl-C stops." : "Ctrl-C stops, and shows what does not fit here.";
  Print(out + "\x1b[J");
}

bool Screen::WaitUntil(std::chrono::steady_clock::time_point deadline) {
  // In short sleeps, since a signal may go to one of the driver's threads.
  constexpr std::chrono::milliseconds kNap(50);
  while (!stopped) {
    if (suspended.exchange(false)) {
      Leave();
      raise(SIGSTOP);
      resized = true;
    }
    if (resized.exchange(false)) Draw();
    const auto now = std::chrono::steady_clock::now();
    if (now >= deadline) return true;
    std::this_thread::sleep_until(std::min(deadline, now + kNap));
  }
  return false;
}

void Screen::Close() {
  Leave();
  if (redraw_ && frame_) Print(frame_(ChooseStyle()));
}

}  // namespace gradkv::cli
