// NCCL, opened at run time. All three throw kUnavailable if it is absent or too old.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/device/device.h"

namespace gradkv::cuda {

void LoadNccl();
std::string NewNcclId();
std::unique_ptr<Communicator> ConnectNccl(std::string_view id,
                                          std::span<const std::shared_ptr<Gpu>> gpus, int first,
                                          int size);

}  // namespace gradkv::cuda
