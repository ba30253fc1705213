// A plot is one kind of figure. It has a panel for each GPU, all on the same axes, so that no line
// has to be told from seven others by its colour. A panel has a trace for each figure, and a trace
// is made of runs: points with no missing sample between them. Places are percentages of the panel,
// so that it fits any width while its labels keep their size.
#include "client/diagnose/report/plots.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <ranges>
#include <span>
#include <vector>

#include "client/diagnose/report/content.h"

namespace gradkv::diagnose {
namespace {

struct Trace {
  std::string_view name;
  Range Span::* field;
};

struct Plot {
  std::string_view id;
  std::string_view title;
  std::string_view unit;
  std::span<const Trace> traces;
  double least_top;  // Of the axis, so that noise about zero does not fill the panel.
};

constexpr auto kMemory = std::to_array<Trace>({{"used", &Span::used_mib}});
constexpr auto kAllocator = std::to_array<Trace>({{"allocated", &Span::allocated_mib},
                                                  {"reserved", &Span::reserved_mib},
                                                  {"peak allocated", &Span::peak_mib}});
constexpr auto kBusy = std::to_array<Trace>({{"busy", &Span::utilization_percent}});
constexpr auto kPcie =
    std::to_array<Trace>({{"in", &Span::pcie_rx_mib_s}, {"out", &Span::pcie_tx_mib_s}});
constexpr auto kPlots = std::to_array<Plot>({
    {"memory", "Memory used", "MiB", kMemory, 10},
    {"allocator", "Allocated against reserved", "MiB", kAllocator, 10},
    {"utilization", "Utilization", "%", kBusy, 100},
    {"pcie", "PCIe traffic", "MiB/s", kPcie, 10},
});
constexpr std::array<std::string_view, 3> kStrokes = {"solid", "dashed", "dotted"};

// The least of 1, 2, 5, 10, 20 and so on that spans `length` in `most` steps.
double RoundStep(double length, int most) {
  const double power = std::pow(10, std::floor(std::log10(length / most)));
  for (const double step : {power, 2 * power, 5 * power}) {
    if (step * most >= length) return step;
  }
  return 10 * power;
}

// The horizontal axis: time, if the samples have times that go forward, or else their numbers.
class Timeline {
 public:
  explicit Timeline(const Readings& readings) {
    Range seconds;
    std::size_t samples = 0;
    for (const Gpu& gpu : readings.gpus) {
      samples = std::max(samples, gpu.series.size());
      double latest = -std::numeric_limits<double>::infinity();
      for (const Span& span : gpu.series.spans()) {
        seconds.Add(span.seconds);
        if (span.seconds.count == 0) {
          timed_ = timed_ && span.used_mib.count + span.utilization_percent.count == 0;
        } else {
          timed_ = timed_ && span.seconds.least >= latest;
          latest = span.seconds.most;
        }
      }
    }
    timed_ = timed_ && seconds.most > seconds.least;
    start_ = timed_ ? seconds.least : 1;
    length_ = (timed_ ? seconds.most : static_cast<double>(samples)) - start_;
  }

  bool empty() const { return !(length_ > 0); }
  bool timed() const { return timed_; }
  double X(double when) const { return 100 * (when - start_) / length_; }

  Range When(const Span& span) const {
    if (timed_) return span.seconds;
    const auto first = static_cast<double>(span.first + 1);
    const auto last = static_cast<double>(span.first + span.count);
    return {2, first, last, first + last};
  }

  std::string DrawAxis(int most_steps) const {
    const auto [unit, title] = !timed_           ? std::pair(1, "sample")
                               : length_ > 14400 ? std::pair(3600, "hours from the start")
                               : length_ > 240   ? std::pair(60, "minutes from the start")
                                                 : std::pair(1, "seconds from the start");
    const double origin = timed_ ? start_ : 0;
    const double step = std::max(RoundStep(length_ / unit, most_steps), timed_ ? 0.0 : 1.0);
    std::string svg;
    for (int i = 0; i <= most_steps + 1; ++i) {
      const double tick = timed_ ? i * step : std::max(i * step, 1.0);
      const double x = X(origin + tick * unit);
      // Sample 1 stands in for 0, unless the next label is too near.
      if (x > 100.01 || (!timed_ && i == 0 && step == 1)) continue;
      svg += fmt::format(R"(<line class="tick" x1="{0:.2f}%" x2="{0:.2f}%" y1="100%" y2="104%"/>)"
                         R"(<text class="x" x="{0:.2f}%" y="100%" dy="18">{1}</text>)",
                         x, step < 1 ? fmt::format("{:.4g}", tick) : Figure(tick));
    }
    return svg + fmt::format(R"(<text class="x-title" x="50%" y="100%" dy="33">{}</text>)", title);
  }

 private:
  bool timed_ = true;
  double start_ = 0;
  double length_ = 0;
};

// A longer time between samples than this means that some are missing.
double LongestPause(const Series& series, const Timeline& timeline) {
  constexpr double kUsualPauses = 5;
  const std::vector<Span>& spans = series.spans();
  std::vector<double> pauses;
  for (std::size_t i = 1; timeline.timed() && i < spans.size(); ++i) {
    const Range& before = spans[i - 1].seconds;
    const Range& after = spans[i].seconds;
    if (before.count > 0 && after.count > 0 && after.least > before.most) {
      pauses.push_back(after.least - before.most);
    }
  }
  if (pauses.empty()) return std::numeric_limits<double>::infinity();
  std::ranges::sort(pauses);
  return kUsualPauses * pauses[pauses.size() / 2];
}

struct Point {
  double x;
  Range value;
};
using Run = std::vector<Point>;

std::vector<Run> FindRuns(const Series& series, const Trace& trace, const Timeline& timeline) {
  const double pause = LongestPause(series, timeline);
  std::vector<Run> runs(1);
  double latest = 0;
  for (const Span& span : series.spans()) {
    const Range& value = span.*trace.field;
    const Range when = timeline.When(span);
    const bool missing = value.count == 0 || when.count == 0;
    if (missing || when.least - latest > pause) runs.emplace_back();
    if (missing) continue;
    latest = when.most;
    if (when.most - when.least > pause * static_cast<double>(span.count)) {  // A gap within.
      runs.back().push_back({timeline.X(when.least), value});
      runs.push_back({{timeline.X(when.most), value}});
    } else {
      runs.back().push_back({timeline.X(when.mean()), value});
    }
  }
  std::erase_if(runs, [](const Run& run) { return run.empty(); });
  return runs;
}

Range Overall(const Series& series, const Trace& trace) {
  Range overall;
  for (const Span& span : series.spans()) overall.Add(span.*trace.field);
  return overall;
}

class Panels {
 public:
  Panels(const Plot& plot, const Timeline& timeline, double most, int most_x_steps)
      : plot_(plot), timeline_(timeline), x_axis_(timeline.DrawAxis(most_x_steps)) {
    most = std::max(most, plot.least_top);
    step_ = RoundStep(most, kMostYSteps);
    top_ = std::ceil(most / step_) * step_;
  }

  std::string Draw(const Gpu& gpu, bool blamed) const {
    std::string traces;
    for (std::size_t i = 0; i < plot_.traces.size(); ++i) {
      traces += fmt::format(R"(<g class="{}" data-trace="{}">{}</g>)", kStrokes[i],
                            plot_.traces[i].name, DrawTrace(gpu.series, plot_.traces[i]));
    }
    return fmt::format(
        R"(<figure class="panel{0}" id="{1}-{2}"><figcaption><b>GPU {2}</b> {3}</figcaption>)"
        R"(<div><svg role="img" aria-label="{4} on GPU {2}: {3}">{5}{6}{7}</svg></div></figure>)"
        "\n",
        blamed ? " blamed" : "", plot_.id, gpu.index, Summarize(gpu.series), plot_.title,
        DrawYAxis(), x_axis_, traces);
  }

 private:
  static constexpr int kMostYSteps = 5;

  double Y(double value) const { return 100 * (1 - std::clamp(value / top_, 0.0, 1.0)); }

  std::string Summarize(const Series& series) const {
    const Trace& trace = plot_.traces.front();
    const Range overall = Overall(series, trace);
    const std::string name = plot_.traces.size() > 1 ? fmt::format("{}: ", trace.name) : "";
    if (overall.count == 0) return name + std::string(kUnknownFigure);
    const std::string least = Figure(overall.least);
    const std::string most = Figure(overall.most);
    return fmt::format("{}{}{}{}{}", name, least == most ? "" : least + " to ", most,
                       plot_.unit == "%" ? "" : " ", plot_.unit);
  }

  std::string DrawYAxis() const {
    std::string svg;
    for (int i = 0; i <= kMostYSteps && i * step_ <= top_; ++i) {
      svg += fmt::format(R"(<line class="{0}" x2="100%" y1="{1:.1f}%" y2="{1:.1f}%"/>)"
                         R"(<text class="y" dx="-7" dy="4" y="{1:.1f}%">{2}</text>)",
                         i == 0 ? "tick" : "grid", Y(i * step_), Figure(i * step_));
    }
    return svg + fmt::format(R"(<text class="y-title" dx="-7" dy="-11">{}</text>)", plot_.unit);
  }

  std::string DrawTrace(const Series& series, const Trace& trace) const {
    std::string bands;
    std::string lines;
    std::string dots;
    const auto place = [this](double x, double value) {
      return fmt::format("{:.2f},{:.1f} ", x, Y(value));
    };
    const auto varies = [](const Point& point) { return point.value.most > point.value.least; };
    for (const Run& run : FindRuns(series, trace, timeline_)) {
      if (std::ranges::any_of(run, varies)) {
        bands += R"(<polygon points=")";
        for (const Point& point : run) bands += place(point.x, point.value.most);
        for (const Point& point : std::views::reverse(run))
          bands += place(point.x, point.value.least);
        bands += R"("/>)";
      }
      if (run.size() == 1) {
        dots += fmt::format(R"(<circle cx="{:.2f}%" cy="{:.1f}%" r="2.5"/>)", run[0].x,
                            Y(run[0].value.mean()));
        continue;
      }
      lines += R"(<polyline points=")";
      for (const Point& point : run) lines += place(point.x, point.value.mean());
      lines += R"("/>)";
    }
    return fmt::format(R"(<svg viewBox="0 0 100 100" preserveAspectRatio="none">{}{}</svg>{})",
                       bands, lines, dots);
  }

  const Plot& plot_;
  const Timeline& timeline_;
  const std::string x_axis_;
  double step_ = 0;
  double top_ = 0;
};

std::string FormatPlot(const Plot& plot, const Readings& readings, const Diagnosis& diagnosis,
                       const Timeline& timeline) {
  Range all;
  std::string legend;
  for (std::size_t i = 0; i < plot.traces.size(); ++i) {
    Range overall;
    for (const Gpu& gpu : readings.gpus) overall.Add(Overall(gpu.series, plot.traces[i]));
    all.Add(overall);
    if (overall.count == 0 || plot.traces.size() == 1) continue;
    legend += fmt::format(R"(<span><svg class="{}" aria-hidden="true">)"
                          R"(<polyline points="0,6 24,6"/></svg>{}</span>)",
                          kStrokes[i], plot.traces[i].name);
  }
  if (all.count == 0) return "";

  const std::size_t count = readings.gpus.size();
  const Panels panels(plot, timeline, all.most, count == 1 ? 6 : 4);
  std::string html = fmt::format("<section class=\"plot\"><h2>{}</h2>\n", plot.title);
  if (!legend.empty()) html += fmt::format("<p class=\"legend\">{}</p>\n", legend);
  html += "<div class=\"panels\">\n";
  for (const Gpu& gpu : readings.gpus) html += panels.Draw(gpu, IsBlamed(gpu, readings, diagnosis));
  return html + "</div></section>\n";
}

}  // namespace

std::string FormatPlots(const Readings& readings, const Diagnosis& diagnosis) {
  const Timeline timeline(readings);
  if (timeline.empty()) return "";
  std::string html;
  for (const Plot& plot : kPlots) html += FormatPlot(plot, readings, diagnosis, timeline);
  const auto merged = [](const Gpu& gpu) { return gpu.series.size() > gpu.series.spans().size(); };
  if (!html.empty() && std::ranges::any_of(readings.gpus, merged)) {
    html +=
        "<p class=\"aside\">Each point is the mean of several samples, and the band around the "
        "line runs from their least to their most.</p>\n";
  }
  return html;
}

}  // namespace gradkv::diagnose
