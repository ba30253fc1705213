#include "client/cli/trace_reader.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "common/core/error.h"

namespace gradkv::cli {
namespace {

// An event's own members, or those of its "args".
struct Members : nlohmann::json::object_t {
  // Only one that is in the range of a time in microseconds.
  std::optional<std::int64_t> Count(std::string_view name) const {
    const auto found = find(name);
    const double number =
        found != end() && found->second.is_number() ? found->second.get<double>() : -1;
    return number >= 0 && number < 1e16 ? std::optional<std::int64_t>(std::llround(number))
                                        : std::nullopt;
  }

  std::string Text(std::string_view name) const {
    const auto found = find(name);
    return found != end() && found->second.is_string() ? found->second.get<std::string>() : "";
  }
};

// Takes one event at a time, since a whole document would need ten times the file's size.
class Reader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  Reader(const std::string& file, Traces& traces) : file_(file), traces_(traces) {}

  void Read() {
    std::ifstream in(file_, std::ios::binary);
    in.peek();  // A folder opens, and fails here.
    if (!in.is_open() || in.bad()) {
      throw MakeError(ErrorCode::kInvalidArgument, "could not read {}: {}.", Quote(file_),
                      std::generic_category().message(errno));
    }
    const bool whole = nlohmann::json::sax_parse(in, this);
    if (!whole && !in.eof()) throw Refusal(fmt::format("it is not JSON at byte {}", bad_byte_));
    std::erase_if(found_, [](const auto& entry) { return entry.second.file.empty(); });
    if (found_.empty()) throw Refusal("it has no rank or server");
    if (!whole) traces_.notes.insert(fmt::format("{} ends early, as after a kill.", Quote(file_)));
    traces_.processes.merge(found_);
    if (found_.empty()) return;
    throw MakeError(ErrorCode::kInvalidArgument, "{} repeats what is in {}. Name each trace once.",
                    Quote(file_), Quote(traces_.processes.at(found_.begin()->first).file));
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool number_integer(number_integer_t value) override { return Set(static_cast<double>(value)); }
  bool number_unsigned(number_unsigned_t value) override { return Set(static_cast<double>(value)); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return Set(value); }
  bool string(string_t& value) override { return Set(value); }
  bool start_array(std::size_t /*size*/) override { return Descend(); }
  bool start_object(std::size_t /*size*/) override { return Descend(); }
  bool end_array() override { return Ascend(); }
  bool end_object() override { return Ascend(); }

  bool key(string_t& name) override {
    if (depth_ == 1) in_events_ = name == "traceEvents";
    if (depth_ == kEventDepth) in_args_ = name == "args";
    name_ = name;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    bad_byte_ = position;
    return false;
  }

 private:
  static constexpr std::size_t kEventDepth = 3;

  Error Refusal(std::string_view cause) const {
    return MakeError(ErrorCode::kInvalidArgument,
                     "{} is not a gradkv trace: {}. Name the file that GRADKV_TRACE did.",
                     Quote(file_), cause);
  }

  bool Set(const auto& value) {
    if (in_events_ && depth_ == kEventDepth) event_.emplace(name_, value);
    if (in_events_ && in_args_ && depth_ == kEventDepth + 1) args_.emplace(name_, value);
    return true;
  }

  bool Descend() {
    ++depth_;
    return true;
  }

  bool Ascend() {
    if (depth_-- != kEventDepth || !in_events_) return true;
    ++events_;
    const std::string phase = event_.Text("ph");
    if (phase == "X") TakeSpan();
    if (phase == "M") TakeMetadata();
    event_.clear();
    args_.clear();
    return true;
  }

  std::int64_t Required(std::string_view name) const {
    if (const std::optional<std::int64_t> count = event_.Count(name)) return *count;
    throw Refusal(fmt::format("event {} has no valid {}", events_, Quote(name)));
  }

  // Other programs' events may have been merged in.
  void TakeSpan() {
    const std::string category = event_.Text("cat");
    const auto* const name = std::ranges::find(trace::kKindNames, category);
    if (name == trace::kKindNames.end()) return;
    const auto kind = static_cast<trace::Kind>(name - trace::kKindNames.begin());
    const std::int64_t start_us = Required("ts");
    const std::int64_t end_us = start_us + Required("dur");
    TracedProcess& process = found_[Required("pid")];
    process.spans.push_back({start_us, end_us, kind});
    if (kind != trace::Kind::kCall || !process.server.empty()) return;
    process.calls.push_back({start_us, end_us, event_.Text("name"), args_.Text("key"),
                             static_cast<double>(args_.Count("bytes").value_or(0))});
  }

  void TakeMetadata() {
    const std::string name = event_.Text("name");
    if (name == "gap") {
      traces_.notes.insert(fmt::format("{} lacks spans: {}.", Quote(file_), args_.Text("cause")));
    }
    if (name != "process_name" || (!args_.Count("rank") && args_.Text("server").empty())) return;
    TracedProcess& process = found_[Required("pid")];
    process.file = file_;
    process.host = args_.Text("host");
    process.server = args_.Text("server");
    process.job = args_.Text("job");
    process.rank = args_.Count("rank");
    process.world_size = args_.Count("world_size").value_or(0);
  }

  const std::string& file_;
  Traces& traces_;
  std::map<std::int64_t, TracedProcess> found_;
  std::size_t depth_ = 0;
  std::size_t events_ = 0;
  std::size_t bad_byte_ = 0;
  bool in_events_ = false;
  bool in_args_ = false;
  std::string name_;
  Members event_;
  Members args_;
};

}  // namespace

Traces ReadTraces(const std::vector<std::string>& files) {
  Traces traces;
  for (const std::string& file : files) Reader(file, traces).Read();
  return traces;
}

}  // namespace gradkv::cli
