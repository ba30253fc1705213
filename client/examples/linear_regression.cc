// Fits y = 2x + 1. Each worker sees its own points, and the store runs the optimizer.
//
//   linear_regression                 one worker
//   mpirun -n 3 linear_regression     three
#include <array>
#include <iostream>

#include "gradkv/store.h"

int main() try {
  gradkv::Store kv = gradkv::Store::Create("local");

  std::array<float, 2> line = {0, 0};  // Slope and intercept.
  kv.Init("line", gradkv::View(line));
  kv.SetOptimizer(gradkv::SGD{.lr = 0.1, .momentum = 0.5, .rescale_grad = 1.0 / kv.num_workers()});

  for (int step = 0; step < 500; ++step) {
    const float x = (static_cast<float>((step + (3 * kv.rank())) % 11) / 5) - 1;
    const float error = (line[0] * x) + line[1] - ((2 * x) + 1);
    const std::array gradient = {error * x, error};
    kv.PushPull("line", gradkv::View(gradient), gradkv::View(line));
  }

  if (kv.rank() == 0) std::cout << "y = " << line[0] << "x + " << line[1] << '\n';
} catch (const gradkv::Error& error) {
  std::cerr << gradkv::ErrorCodeName(error.code()) << ": " << error.what() << '\n';
  return 1;
}
