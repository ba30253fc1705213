#include "common/memory/free_list.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "property.h"

namespace gradkv {
namespace {

using Span = std::pair<std::uint64_t, std::uint64_t>;  // Begin and end.

// The gaps that `taken` leaves in `whole`.
std::vector<Span> Gaps(std::vector<Span> taken, Span whole) {
  std::ranges::sort(taken);
  taken.emplace_back(whole.second, whole.second);
  std::vector<Span> gaps;
  std::uint64_t at = whole.first;
  for (const Span& span : taken) {
    if (span.first > at) gaps.emplace_back(at, span.first);
    at = span.second;
  }
  return gaps;
}

void TakeAndCheck(FreeList& list, std::vector<Span>& taken, Span whole, std::size_t size) {
  const auto length = [](const Span& span) { return span.second - span.first; };
  std::vector<Span> fits = Gaps(taken, whole);
  std::erase_if(fits, [&](const Span& gap) { return length(gap) < size; });
  const std::optional<std::uint64_t> begin = list.Take(size);
  RC_ASSERT(begin.has_value() == !fits.empty());
  if (!begin) return;
  RC_ASSERT(*begin == std::ranges::min(fits, {}, length).first);
  taken.emplace_back(*begin, *begin + size);
}

void GiveAndCheck(FreeList& list, std::vector<Span>& taken, Span whole) {
  std::swap(taken[Draw<std::size_t>(0, taken.size() - 1)], taken.back());
  const Span span = taken.back();
  taken.pop_back();
  const FreeList::Range joined = list.Give(span.first, span.second - span.first);
  RC_ASSERT((joined.begin <= span.first && span.second <= joined.end));
  RC_ASSERT(std::ranges::count(Gaps(taken, whole), Span(joined.begin, joined.end)) == 1);
}

TEST(FreeList, TakesTheBestFitAndJoinsNeighbours) {
  ExpectProperty([] {
    const std::uint64_t unit = std::uint64_t{1} << Draw(0, 34);
    const std::uint64_t base = Draw<std::uint64_t>(0, 3) * unit;
    const Span whole = {base, base + (64 * unit)};
    FreeList list;
    list.Give(base, 64 * unit);
    std::vector<Span> taken;
    for (int step = 0; step < 60; ++step) {
      if (taken.empty() || Draw(0, 4) < 3) {
        TakeAndCheck(list, taken, whole, Draw<std::uint64_t>(1, 12) * unit);
      } else {
        GiveAndCheck(list, taken, whole);
      }
    }
    while (!taken.empty()) GiveAndCheck(list, taken, whole);
    RC_ASSERT(list.Take(64 * unit) == base);
  });
}

TEST(FreeList, RangesWithAGapBetweenThemStayApart) {
  FreeList list;
  EXPECT_FALSE(list.Take(1));
  list.Give(0, 10);
  list.Give(11, 10);
  EXPECT_FALSE(list.Take(11));
  list.Give(10, 1);
  EXPECT_EQ(list.Take(21), 0U);
}

}  // namespace
}  // namespace gradkv
