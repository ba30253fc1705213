// A forked child must keep what it was forked with, and in shared memory the parent and its peers
// go on writing. So a fork first copies the tensors that the program has there, and in the child
// the copy takes their place.
#pragma once

#include "gradkv/tensor.h"

namespace gradkv {

// Returns an owner that also has the tensor copied for children, for as long as it lives.
std::shared_ptr<void> SnapshotAtFork(const Tensor& tensor);

// Children that are forked in a row share one copy. This frees the parent's hold on it.
void DropForkSnapshot();

}  // namespace gradkv
