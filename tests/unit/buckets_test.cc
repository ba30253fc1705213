#include "common/engine/buckets.h"

#include <algorithm>
#include <map>

#include "property.h"

namespace gradkv {
namespace {

std::vector<Bucket> Plan(const std::vector<std::vector<Slice>>& keys, int owners,
                         std::size_t most_column, std::size_t most_keys) {
  const std::vector<std::span<const Slice>> spans(keys.begin(), keys.end());
  return PlanBuckets(spans, owners, most_column, most_keys);
}

TEST(PlanBuckets, PiecesTileEverySliceAndNeverCollide) {
  ExpectProperty([] {
    const int owners = Draw(1, 9);
    const auto most_column = Draw<std::size_t>(kPieceAlignment, 5000);
    const auto most_keys = Draw<std::size_t>(1, 6);
    Partition partition(owners);
    std::vector<std::vector<Slice>> keys(Draw<std::size_t>(0, 12));
    for (std::vector<Slice>& key : keys) {
      key = partition.Place(Draw<std::size_t>(0, Draw(0, 1) == 0 ? 40 : 40'000), 4);
    }

    std::map<std::pair<std::size_t, int>, std::size_t> placed;  // By key and owner.
    std::size_t next_key = 0;
    for (const Bucket& bucket : Plan(keys, owners, most_column, most_keys)) {
      RC_ASSERT(bucket.column <= most_column && bucket.column % kPieceAlignment == 0);
      RC_ASSERT(!bucket.keys.empty() && bucket.keys.size() <= most_keys);
      for (const std::size_t key : bucket.keys) RC_ASSERT(key == next_key++);
      if (bucket.last_key_goes_on) --next_key;
      std::vector<std::size_t> filled(owners);
      for (const Bucket::Piece& piece : bucket.pieces) {
        const auto slice = std::ranges::find(keys[piece.key], piece.owner, &Slice::owner);
        std::size_t& done = placed[{piece.key, piece.owner}];
        RC_ASSERT(std::ranges::count(bucket.keys, piece.key) == 1 && piece.size > 0);
        RC_ASSERT(piece.in_slice == done && piece.in_key == slice->begin + done);
        RC_ASSERT(piece.in_column >= filled[piece.owner] && piece.in_column % kPieceAlignment == 0);
        done += piece.size;
        filled[piece.owner] = piece.in_column + piece.size;
      }
      const std::size_t fullest = std::ranges::max(filled);
      RC_ASSERT(fullest <= bucket.column && bucket.column < fullest + kPieceAlignment);
    }
    RC_ASSERT(next_key == keys.size());
    for (std::size_t key = 0; key < keys.size(); ++key) {
      for (const Slice& slice : keys[key]) RC_ASSERT((placed[{key, slice.owner}]) == slice.size);
    }
  });
}

TEST(PlanBuckets, KeysOfDifferentOwnersShareABucketAndAHugeOneFillsSeveral) {
  EXPECT_EQ(Plan({{{0, 0, 64}}, {{1, 0, 64}}}, 2, 64, 10).size(), 1U);
  EXPECT_EQ(Plan({{{0, 0, 640}, {1, 640, 641}}}, 2, 64, 10).size(), 11U);
}

TEST(BucketBytesPerElement, SixteenBitKeysNeedRoomForAWideSumAndTheirResult) {
  EXPECT_EQ(BucketBytesPerElement(DType::kFloat32), 4U);
  EXPECT_EQ(BucketBytesPerElement(DType::kBFloat16), 6U);
  EXPECT_EQ(BucketBytesPerElement(DType::kInt16), 6U);
  EXPECT_EQ(BucketBytesPerElement(DType::kInt8), 1U);
}

}  // namespace
}  // namespace gradkv
