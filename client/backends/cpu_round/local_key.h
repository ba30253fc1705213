#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/backends/cpu_round/post.h"
#include "client/backends/host/board.h"
#include "common/engine/partition.h"
#include "common/engine/shard.h"

namespace gradkv {

// What one worker knows about a key.
struct LocalKey {
  // A slice in bytes, and where its owner keeps the value. For a relay, see its post.
  struct Part {
    int owner = 0;
    std::size_t offset = 0;
    std::size_t bytes = 0;
    std::byte* value = nullptr;
  };

  std::string name;
  DType dtype = DType::kFloat32;
  std::size_t bytes = 0;
  std::vector<Part> parts;
  bool owned = false;  // This worker has a part,
  Part own;            // which is this one.
  std::optional<Shard> shard;

  std::shared_ptr<Board<Post>> board;
  std::size_t index = 0;

  Post& post(int rank) const { return board->at(rank, index); }
  Tally& tally() const { return post(0).tally; }
};

}  // namespace gradkv
