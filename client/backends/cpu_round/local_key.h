#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/backends/cpu_round/post.h"
#include "client/backends/host/board.h"
#include "common/engine/partition.h"
#include "common/engine/shard.h"
#include "gradkv/backend.h"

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

  LocalKey(const NewKey& key, std::shared_ptr<Board<Post>> posts, std::size_t index_in_posts)
      : name(key.name),
        dtype(key.value.dtype),
        bytes(key.value.bytes()),
        board(std::move(posts)),
        index(index_in_posts) {}

  // Returns true if the part is this worker's, whose rank on the host is `rank`.
  bool AddPart(const Part& part, int rank) {
    parts.push_back(part);
    if (part.owner != rank) return false;
    own = part;
    return owned = true;
  }

  std::string name;
  DType dtype;
  std::size_t bytes;
  std::vector<Part> parts;
  bool owned = false;  // This worker has a part,
  Part own;            // which is this one.
  std::optional<Shard> shard;
  Norms norms;  // Of the average that the shard holds.

  std::shared_ptr<Board<Post>> board;
  std::size_t index;

  Post& post(int rank) const { return board->at(rank, index); }
  Tally& tally() const { return post(0).tally; }
};

}  // namespace gradkv
