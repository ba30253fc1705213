// A worker that has closed its store may still serve the others: with its host's shards, or with
// what it kept of its GPU's. Its process waits for them before it exits.
#pragma once

#include <functional>
#include <memory>

namespace gradkv {

// The exit waits until `service` has expired.
void HoldExitFor(std::weak_ptr<const void> service);

// That wait, for a program that exits without C's `exit`, or that must see Ctrl-C meanwhile. In
// haste it lasts a moment only. What it gives up on holds the exit no more.
void AwaitServices(bool haste, const std::function<bool()>& interrupted = {});

}  // namespace gradkv
