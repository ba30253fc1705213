// Experimental: what an adapter for a training framework needs. It may change in any release.
#pragma once

#include <bitset>
#include <cstdint>

namespace gradkv {

// A round sums and applies. These take the two apart, so that gradients can travel before the
// weights may change, and so that their norm can come between. Each is a round of its own.
enum class Stage : std::uint8_t {
  kWhole,

  // Sums, and the owners hold the sum until the key's next round. It takes no out and changes
  // nothing, so it can be a guess: one that is still open does not hold up reads or Close.
  kReduce,

  kApplyHeld,    // Takes no gradient, and updates from the held sum.
  kApplyAgreed,  // Every worker gives the same gradient, and it counts once.
};

// What owners keep for each element of a key. All but the value are float32.
enum class Array : std::uint8_t {
  kValue,
  kSquares,   // torch's square_avg, exp_avg_sq or sum.
  kMomentum,  // momentum_buffer or exp_avg.
  kExtra,     // grad_avg or max_exp_avg_sq.
  kMaster,    // The unrounded value of a 16-bit key.
};

inline constexpr int kNumArrays = 5;

// How far the optimizer has come with a key, or with a part of it.
struct KeyProgress {
  std::uint64_t steps = 0;
  std::bitset<kNumArrays> written = {};  // By Array: the state that a step or a write has set.

  void Add(const KeyProgress& part) {
    if (part.steps > steps) steps = part.steps;
    written |= part.written;
  }
};

}  // namespace gradkv
