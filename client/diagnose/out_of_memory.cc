// What PyTorch's out-of-memory message shows by itself.
#include <algorithm>

#include "client/diagnose/causes.h"
#include "client/diagnose/phrases.h"

namespace gradkv::diagnose {
namespace {

// Older messages do not say what the process holds beyond its allocator, so that is allowed for.
double HeldByOthers(const OutOfMemory& oom) {
  if (!oom.total_mib || !oom.free_mib) return 0;
  const double used = *oom.total_mib - *oom.free_mib;
  if (oom.own_mib && *oom.own_mib <= *oom.total_mib) return used - *oom.own_mib;
  const double outside = used - oom.reserved_mib.value_or(used);
  return outside > std::min(kMostContextMib, *oom.total_mib / 2) ? outside : 0;
}

}  // namespace

std::optional<Finding> ExplainOutOfMemory(const Readings& readings) {
  if (!readings.out_of_memory) return std::nullopt;
  const OutOfMemory& oom = *readings.out_of_memory;
  Finding finding{
      readings.gpus.size() == 1 ? Cause::kSingleGpu : Cause::kUnknown,
      {oom.gpu},
      fmt::format("PyTorch ran out of memory on GPU {}", oom.gpu),
      fmt::format("Use a smaller batch, or activation checkpointing. {}", kShardTheState)};
  if (oom.asked_mib) finding.evidence += ", asking for " + Mib(*oom.asked_mib);
  if (oom.free_mib) finding.evidence += fmt::format(" with {} free", Mib(*oom.free_mib));
  finding.evidence += '.';
  const double reserved = oom.reserved_mib.value_or(0);
  const double cached = reserved - oom.allocated_mib.value_or(reserved);
  if (oom.allocated_mib && oom.reserved_mib) {
    AddSentence(finding.evidence, fmt::format("Its tensors took {}, and its cache another {}.",
                                              Mib(*oom.allocated_mib), Mib(cached)));
  }
  if (!oom.asked_mib || !oom.total_mib) return finding;

  const double asked = *oom.asked_mib;
  const double total = *oom.total_mib;
  const double others = HeldByOthers(oom);
  const double beside = oom.own_mib && oom.reserved_mib ? *oom.own_mib - reserved : 0;
  const auto conclude = [&finding](std::string_view evidence, std::string_view fix) {
    AddSentence(finding.evidence, evidence);
    finding.fix = fix;
  };
  if (asked > total) {
    conclude(
        "That one tensor is larger than the GPU.",
        "Find it in the traceback. A wrong broadcast, or attention over a long sequence, makes "
        "such a shape; otherwise work on it in pieces.");
  } else if (oom.allowed_mib && reserved + asked > *oom.allowed_mib && oom.free_mib >= asked) {
    conclude(
        fmt::format("The GPU had the room, but the process is allowed {}.", Mib(*oom.allowed_mib)),
        "Raise or remove torch.cuda.set_per_process_memory_fraction.");
  } else if (others >= std::max(1024.0, total / 10)) {
    finding.cause = Cause::kOtherProcess;
    conclude(fmt::format("{} {}. That fits another job, or other ranks' contexts.", Mib(others),
                         oom.own_mib ? "belonged to other processes"
                                     : "was outside its allocator, more than a context takes"),
             "Run `gradkv mem` on that host while the job starts, to see who holds it. Choose free "
             "GPUs with CUDA_VISIBLE_DEVICES.");
  } else if (beside > std::max(kMostContextMib, total / 5) && beside <= total) {
    conclude(fmt::format("The process held another {} outside PyTorch's allocator.", Mib(beside)),
             "Look for another library in the process that takes GPU memory. TensorFlow and JAX "
             "take most of it at the start unless told not to.");
  } else if (cached >= std::max(asked, total / 20)) {
    conclude(
        "The cache had the room, but in pieces that were too small.",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and pad batches to a few sizes.");
  }
  return finding;
}

}  // namespace gradkv::diagnose
