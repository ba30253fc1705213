#include "common/engine/partition.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "property.h"

namespace gradkv {
namespace {

constexpr std::size_t kSmallKeyBytes = 64 << 10;

// Sizes of every magnitude up to 2^40.
std::size_t DrawElements() { return Draw<std::size_t>(0, std::size_t{1} << Draw(0, 40)); }

std::size_t DrawElementBytes() { return std::size_t{1} << Draw(0, 3); }

int DrawOwners() { return Draw(1, 1 << Draw(0, 10)); }

std::size_t Spread(const Partition& partition) {
  const auto [least, most] = std::ranges::minmax(partition.bytes_by_owner());
  return most - least;
}

TEST(Partition, SlicesTileEachKeyAndAddUpToTheOwnersBytes) {
  ExpectProperty([] {
    const int owners = DrawOwners();
    Partition partition(owners);
    std::vector<std::size_t> bytes(static_cast<std::size_t>(owners));
    for (int keys = Draw(1, 20); keys > 0; --keys) {
      const std::size_t elements = DrawElements();
      const std::size_t element_bytes = DrawElementBytes();
      Slice previous{.owner = -1};
      for (const Slice& slice : partition.Place(elements, element_bytes)) {
        RC_ASSERT(slice.owner > previous.owner);
        RC_ASSERT(slice.begin == previous.end());
        RC_ASSERT(slice.begin * element_bytes % 64 == 0U);
        RC_ASSERT((slice.size > 0 || elements == 0));
        bytes.at(static_cast<std::size_t>(slice.owner)) += slice.size * element_bytes;
        previous = slice;
      }
      RC_ASSERT(previous.owner >= 0);
      RC_ASSERT(previous.end() == elements);
    }
    RC_ASSERT(std::ranges::equal(bytes, partition.bytes_by_owner()));
  });
}

TEST(Partition, OwnersNeverDifferByMoreThanOneSmallKey) {
  ExpectProperty([] {
    Partition partition(DrawOwners());
    for (int keys = Draw(1, 40); keys > 0; --keys) {
      const std::size_t elements = DrawElements();
      partition.Place(elements, DrawElementBytes());
      RC_ASSERT(Spread(partition) <= kSmallKeyBytes);
    }
  });
}

TEST(Partition, BytesOverWeightNeverDifferByMoreThanOneSmallKey) {
  ExpectProperty([] {
    std::vector<std::size_t> weights(Draw<std::size_t>(1, 20));
    for (std::size_t& weight : weights) weight = Draw<std::size_t>(1, 40);
    Partition partition(weights);
    for (int keys = Draw(1, 40); keys > 0; --keys) {
      const std::size_t elements = DrawElements();
      std::size_t end = 0;
      for (const Slice& slice : partition.Place(elements, DrawElementBytes())) {
        RC_ASSERT(std::exchange(end, slice.end()) == slice.begin);
      }
      RC_ASSERT(end == elements);
      std::vector<std::size_t> loads(weights.size());
      std::ranges::transform(partition.bytes_by_owner(), weights, loads.begin(), std::divides());
      RC_ASSERT(std::ranges::max(loads) - std::ranges::min(loads) <= kSmallKeyBytes);
    }
  });
}

TEST(Partition, TheRaggedEndsOfManyEqualKeysDoNotPileUp) {
  for (const int owners : {2, 3, 8}) {
    Partition partition(owners);
    for (int key = 0; key < 2000; ++key) partition.Place((std::size_t{24} * 64 * 16) + 63, 4);
    EXPECT_LE(Spread(partition), kSmallKeyBytes) << owners << " owners";
  }
}

TEST(Partition, AKeyUnder64KiBGoesWholeToTheLightestOwner) {
  Partition partition(3);
  using Slices = std::vector<Slice>;
  EXPECT_EQ(partition.Place(16383, 4), (Slices{{0, 0, 16383}}));
  EXPECT_EQ(partition.Place(100, 4), (Slices{{1, 0, 100}}));
  EXPECT_EQ(partition.Place(150, 2), (Slices{{2, 0, 150}}));
  EXPECT_EQ(partition.Place(1, 4), (Slices{{2, 0, 1}}));
  EXPECT_EQ(partition.Place(16384, 4).size(), 3U);
}

}  // namespace
}  // namespace gradkv
