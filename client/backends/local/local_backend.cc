#include "client/backends/local/local_backend.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "client/backends/host/collectives.h"
#include "client/backends/host/host_options.h"
#include "client/backends/local/local_exchange.h"
#include "common/core/error.h"
#include "common/core/tensor.h"

namespace gradkv {
namespace {

void CheckOnHost(const Tensors& tensors) {
  for (const TensorView& tensor : tensors) {
    if (tensor.device.kind == Device::Kind::kHost) continue;
    throw MakeError(ErrorCode::kUnimplemented,
                    "a tensor is on {}, and this release takes host tensors only. Move it to the "
                    "CPU.",
                    DeviceName(tensor.device));
  }
}

class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(const StoreOptions& options)
      : session_(std::make_shared<Session>(options, "local")),
        group_(session_->group()),
        heap_(*group_.heap()),
        pool_(std::make_shared<Pool>("host", group_.heap(), options.memory_limit)),
        collectives_(*session_),
        partition_(group_.size()),
        exchange_(group_, session_->queue(), keys_) {
    session_->Attach(exchange_);
  }

  std::vector<std::string> AllGather(std::string_view call, std::string_view message) override {
    session_->Enter();
    return collectives_.AllGather(call, message);
  }

  void Init(std::span<const NewKey> new_keys) override {
    Partition partition = partition_;
    std::vector<LocalKey> keys;
    const auto board = std::make_shared<PostBoard>();
    const std::size_t board_bytes = new_keys.size() * sizeof(Post);
    const std::vector<std::string> boards = collectives_.Agree("init", [&] {
      board->own = pool_->Allocate(board_bytes, Purpose::kStaging);
      for (const NewKey& key : new_keys) keys.push_back(Place(key, partition, board, keys.size()));
      return std::to_string(heap_.Locate(board->own.data(), board_bytes));
    });
    try {
      for (const std::string& ref : boards) {
        board->by_rank.push_back(
            reinterpret_cast<Post*>(heap_.Resolve(std::stoull(ref), board_bytes)));
      }
      for (LocalKey& key : keys) FindValues(key, new_keys[key.index].value);
      collectives_.Barrier("init");
    } catch (const Error& error) {
      board->own.Abandon();  // The others may be reading it.
      session_->Fail(error);
    }

    const std::scoped_lock submit_lock(submit_mu_);
    const auto pause = session_->Pause();
    partition_ = std::move(partition);
    std::ranges::move(keys, std::back_inserter(keys_));
    staging_.resize(keys_.size());
    session_->queue().AddLanes(keys.size());
  }

  void ChooseRule(std::span<const KeyId> keys, const Optimizer& optimizer) override {
    session_->Drain({keys.begin(), keys.end()});
    std::vector<Shard::State> reserved(keys.size());
    collectives_.Agree("set_optimizer", [&] {
      const auto pause = session_->Pause();
      for (std::size_t i = 0; i < keys.size(); ++i) {
        if (const auto& shard = keys_[keys[i]].shard) reserved[i] = shard->Reserve(optimizer);
      }
      return "";
    });
    const auto pause = session_->Pause();
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (auto& shard = keys_[keys[i]].shard) shard->Reset(optimizer, std::move(reserved[i]));
    }
  }

  void Broadcast(std::span<const Entry> entries) override {
    collectives_.Agree("broadcast", [&] {
      for (const Entry& entry : entries) {
        CheckOnHost(entry.value);
        CheckOnHost(entry.out);
      }
      return "";
    });
    collectives_.Broadcast(entries);
  }

  std::shared_ptr<Pending> Submit(Request request) override {
    session_->Enter();
    for (const Transfer& transfer : request.transfers) {
      CheckOnHost(transfer.gradients);
      CheckOnHost(transfer.outs);
    }
    if (request.kind == Request::Kind::kPush && group_.size() == 1) {
      // With nobody to wait for, the round itself is cheaper than a copy.
      request.kind = Request::Kind::kPushPull;
      std::shared_ptr<Pending> pending = session_->Submit(std::move(request), {});
      pending->Wait();
      return pending;
    }
    session_->MakeRoomFor(request);
    const std::scoped_lock lock(submit_mu_);
    session_->Enter();  // Close frees the keys under this lock.
    std::vector<std::shared_ptr<Buffer>> staging;
    staging.reserve(request.transfers.size());
    for (const Transfer& transfer : request.transfers) {
      staging.push_back(FindStaging(request.kind, transfer));
    }
    for (std::size_t i = 0; i < staging.size(); ++i) {
      Transfer& transfer = request.transfers[i];
      std::shared_ptr<Buffer>& kept = staging_[transfer.key];
      if (staging[i] && (!kept || kept->size() < staging[i]->size())) kept = staging[i];
      if (request.kind == Request::Kind::kPush) CopyGradients(transfer, *staging[i]);
    }
    return session_->Submit(std::move(request), std::move(staging));
  }

  Tensor Empty(const Shape& shape, DType dtype) override {
    session_->Enter();
    Tensor tensor{{.dtype = dtype, .shape = shape}, nullptr};
    Buffer buffer = pool_->Allocate(tensor.bytes(), Purpose::kGradients);
    tensor.data = buffer.data();
    tensor.owner = ShareWithUser(std::move(buffer));
    return tensor;
  }

  std::vector<MemoryUsage> Memory() override { return {pool_->Usage()}; }

  void Close() override {
    try {
      session_->Close();
    } catch (const Error&) {
      FreeKeys();
      throw;
    }
    FreeKeys();
  }

 private:
  // Works out who owns what, and makes this worker's shard and post.
  LocalKey Place(const NewKey& new_key, Partition& partition,
                 const std::shared_ptr<PostBoard>& board, std::size_t index) {
    CheckOnHost(new_key.value);
    const DType dtype = new_key.value.dtype;
    const std::size_t width = DTypeSize(dtype);
    LocalKey key;
    key.name = new_key.name;
    key.bytes = new_key.value.bytes();
    key.board = board;
    key.index = index;
    Post* const post = new (board->own.data() + (index * sizeof(Post))) Post;
    for (const Slice& slice : partition.Place(new_key.value.size(), width)) {
      key.parts.push_back({slice.owner, slice.begin * width, slice.size * width, nullptr});
      if (slice.owner != group_.rank()) continue;
      key.own = key.parts.back();
      const Shard& shard = key.shard.emplace(*pool_, dtype, slice.size, new_key.optimizer);
      post->value = heap_.Locate(shard.value(), key.own.bytes);
    }
    return key;
  }

  // Rank 0 also fills them.
  void FindValues(LocalKey& key, const TensorView& initial) {
    for (LocalKey::Part& part : key.parts) {
      part.value = heap_.Resolve(key.post(part.owner).value, part.bytes);
      if (group_.rank() == 0 && part.bytes > 0) {
        std::memcpy(part.value, Advance(initial.data, part.offset), part.bytes);
      }
    }
  }

  // Shared memory for the transfer's gradients, if it needs any. A key keeps one buffer for its
  // operations to use in turn; only a push that must copy while that is busy gets another.
  std::shared_ptr<Buffer> FindStaging(Request::Kind kind, const Transfer& transfer) {
    const LocalKey& key = keys_[transfer.key];
    const bool copies_now = kind == Request::Kind::kPush;
    std::size_t bytes = 0;
    for (const TensorView& gradient : transfer.gradients) {
      if (copies_now) {
        bytes += key.bytes;
      } else if (heap_.Locate(gradient.data, key.bytes) == 0) {
        bytes += key.bytes - key.own.bytes;
      }
    }
    if (bytes == 0 && !copies_now) return nullptr;
    const std::shared_ptr<Buffer>& kept = staging_[transfer.key];
    if (kept && kept->size() >= bytes && (!copies_now || session_->queue().Idle(transfer.key))) {
      return kept;
    }
    return std::make_shared<Buffer>(pool_->Allocate(bytes, Purpose::kStaging));
  }

  static void CopyGradients(Transfer& transfer, const Buffer& staging) {
    std::byte* next = staging.data();
    for (TensorView& gradient : transfer.gradients) {
      const std::size_t bytes = gradient.bytes();
      if (bytes > 0) std::memcpy(next, gradient.data, bytes);
      gradient.data = next;
      next += bytes;
    }
  }

  // Values and posts stay while another worker may pull. The last one out frees the file.
  void FreeKeys() {
    const std::scoped_lock lock(submit_mu_);
    const bool last = std::ssize(group_.Departed()) == group_.size();
    for (LocalKey& key : keys_) {
      if (last) break;
      key.board->own.Abandon();
      if (key.shard) key.shard->AbandonValue();
    }
    keys_.clear();
    staging_.clear();
  }

  const std::shared_ptr<Session> session_;
  Group& group_;
  SharedHeap& heap_;
  const std::shared_ptr<Pool> pool_;
  Collectives collectives_;
  Partition partition_;

  std::mutex submit_mu_;
  std::deque<LocalKey> keys_;  // Grows under submit_mu_ and a pause; either lets it be read.
  std::vector<std::shared_ptr<Buffer>> staging_;  // By key.
  LocalExchange exchange_;
};

}  // namespace

std::shared_ptr<Backend> MakeLocalBackend(const StoreOptions& options) {
  RefuseServerOptions("local", options);
  if (!options.devices.empty()) {
    throw Error(ErrorCode::kUnimplemented,
                "this release takes host tensors only. Leave devices out.");
  }
  ThreadsPerWorker(1);  // A bad GRADKV_THREADS is refused before the others count on this rank.
  return std::make_shared<LocalBackend>(options);
}

}  // namespace gradkv
