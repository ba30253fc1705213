#include "common/memory/report.h"

#include <gmock/gmock.h>

namespace gradkv {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// The heaviest's index and the ratio, or nothing.
std::vector<double> ImbalanceOf(const std::vector<double>& amounts) {
  const std::optional<Imbalance> found = FindImbalance(amounts);
  if (!found) return {};
  return {static_cast<double>(found->heaviest), found->ratio};
}

TEST(FindImbalance, IsTheHeaviestOverTheMedianOfTheOthersInUse) {
  EXPECT_EQ(ImbalanceOf({5, 5}), (std::vector<double>{0, 1}));
  EXPECT_EQ(ImbalanceOf({1, 12, 4, 11}), (std::vector<double>{1, 3}));
  EXPECT_EQ(ImbalanceOf({0, 0, 2, 0, 4, 6}), (std::vector<double>{5, 2}));
}

TEST(FindImbalance, NeedsTwoPlacesInUse) {
  EXPECT_TRUE(ImbalanceOf({}).empty());
  EXPECT_TRUE(ImbalanceOf({0, 7, 0}).empty());
}

TEST(FormatMemoryReport, HasARowForEachPlaceAndTheRatioOfPeaks) {
  const std::string report =
      FormatMemoryReport({{{"cuda:0", 1, 2, 3, 4, 5, 15, 20}}, {{"cuda:1", 9, 0, 0, 0, 0, 9, 50}}});
  EXPECT_THAT(report, ContainsRegex("weights +gradients +optimizer_state +staging +cached +total"));
  EXPECT_THAT(report, ContainsRegex("0 +cuda:0 +1 B +2 B +3 B +4 B +5 B +15 B +20 B\n"));
  EXPECT_THAT(report, HasSubstr("ratio 2.50: the peak on cuda:1 of rank 1"));
  EXPECT_THAT(report, Not(HasSubstr("emulated")));
}

TEST(FormatMemoryReport, SaysWhenThereIsNoRatioAndWhenDevicesAreEmulated) {
  const std::string report = FormatMemoryReport({{{.place = "emu:0", .peak = 1}}});
  EXPECT_THAT(report, HasSubstr("no imbalance ratio"));
  EXPECT_THAT(report, HasSubstr("emulated"));
}

}  // namespace
}  // namespace gradkv
