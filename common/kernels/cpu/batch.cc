#include "common/kernels/cpu/batch.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "common/kernels/cpu/fused_pass.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

constexpr std::size_t kCopy = std::numeric_limits<std::size_t>::max();
constexpr std::size_t kLongCopy = kCopy - 1;  // It would leave the cache before it is read.
constexpr std::size_t kLongCopyBytes = std::size_t{4} << 20;
constexpr std::size_t kTaskBytes = std::size_t{256} << 10;
constexpr std::size_t kBatchBytesPerThread = std::size_t{4} << 20;

// For a trace. Calls `run` once for each kind of work, with only those pieces left in the tasks.
template <typename Piece>
void RunKindByKind(std::vector<Piece>& pieces, std::vector<std::size_t>& task_starts,
                   const auto& measure, const auto& run) {
  using trace::Kind;
  const std::vector<Piece> all = pieces;
  const std::vector<std::size_t> starts = task_starts;
  for (const Kind wanted : {Kind::kCopy, Kind::kSum, Kind::kUpdate, Kind::kSumUpdate}) {
    pieces.clear();
    std::size_t total = 0;
    for (std::size_t task = 0; task + 1 < starts.size(); ++task) {
      for (std::size_t i = starts[task]; i < starts[task + 1]; ++i) {
        const auto [kind, bytes] = measure(all[i]);
        if (kind != wanted) continue;
        pieces.push_back(all[i]);
        total += bytes;
      }
      task_starts[task + 1] = pieces.size();
    }
    if (pieces.empty()) continue;
    const trace::Span span(wanted, {.bytes = total});
    run();
  }
}

}  // namespace

void CpuBatch::AddPass(const Pass& pass, std::span<const void* const> gradients,
                       std::span<void* const> outs, Norms* norms) {
  Job& job = jobs_.emplace_back(Job{pass, gradients_.size(), outs_.size(), norms});
  job.pass.num_gradients = gradients.size();
  job.pass.num_outs = outs.size();
  job.pass.measures = norms != nullptr;
  gradients_.insert(gradients_.end(), gradients.begin(), gradients.end());
  outs_.insert(outs_.end(), outs.begin(), outs.end());
  AddPieces({jobs_.size() - 1, 0, pass.size, nullptr, nullptr}, DTypeSize(pass.dtype));
}

void CpuBatch::AddCopy(void* to, const void* from, std::size_t bytes) {
  AddPieces({bytes < kLongCopyBytes ? kCopy : kLongCopy, 0, bytes, to, from}, 1);
}

void CpuBatch::AddPieces(Piece whole, std::size_t element_bytes) {
  for (Piece piece = whole; piece.begin < whole.end; piece.begin = piece.end) {
    piece.end = std::min(piece.begin + kTaskBytes / element_bytes, whole.end);
    if (task_starts_.empty() || task_bytes_ >= kTaskBytes) {
      task_starts_.push_back(pieces_.size());
      task_bytes_ = 0;
    }
    if (piece.job < kLongCopy && jobs_[piece.job].norms != nullptr) {
      piece.part = norms_.size();
      norms_.emplace_back(jobs_[piece.job].norms, Norms());
    }
    pieces_.push_back(piece);
    task_bytes_ += (piece.end - piece.begin) * element_bytes;
  }
  bytes_ += whole.end * element_bytes;
}

bool CpuBatch::Full() const {
  return bytes_ >= kBatchBytesPerThread * static_cast<std::size_t>(threads_.size());
}

void CpuBatch::Run() {
  for (Job& job : jobs_) {
    job.pass.gradients = gradients_.data() + job.first_gradient;
    job.pass.outs = outs_.data() + job.first_out;
  }
  const std::size_t tasks = task_starts_.size();
  task_starts_.push_back(pieces_.size());
  const auto run = [&] { threads_.ForEach(tasks, [this](std::size_t task) { RunTask(task); }); };
  if (trace::Current() == nullptr) [[likely]] {
    run();
  } else {
    const auto measure = [this](const Piece& piece) {
      const std::size_t size = piece.end - piece.begin;
      if (piece.job >= kLongCopy) return std::pair(trace::Kind::kCopy, size);
      const Pass& pass = jobs_[piece.job].pass;
      return std::pair(TraceKindOf(pass), size * DTypeSize(pass.dtype));
    };
    RunKindByKind(pieces_, task_starts_, measure, run);
  }
  for (const auto& [total, part] : norms_) total->Add(part);
  norms_.clear();
  jobs_.clear();
  gradients_.clear();
  outs_.clear();
  pieces_.clear();
  task_starts_.clear();
  bytes_ = 0;
}

void CpuBatch::RunTask(std::size_t task) {
  for (std::size_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) {
    const Piece& piece = pieces_[i];
    if (piece.job >= kLongCopy) {
      void* const to = static_cast<std::byte*>(piece.to) + piece.begin;
      const void* const from = static_cast<const std::byte*>(piece.from) + piece.begin;
      if (piece.job == kCopy) std::memcpy(to, from, piece.end - piece.begin);
      if (piece.job == kLongCopy) CopyPastCache(to, from, piece.end - piece.begin);
      continue;
    }
    const Job& job = jobs_[piece.job];
    const Norms norms = RunPassOnCpu(job.pass, piece.begin, piece.end);
    if (job.norms != nullptr) norms_[piece.part].second = norms;
  }
}

}  // namespace gradkv
