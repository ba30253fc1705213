#include "gradkv/small_vector.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "property.h"

namespace gradkv {
namespace {

TEST(SmallVector, FollowsAVectorOnBothSidesOfItsInlineSize) {
  using Texts = SmallVector<std::string, 2>;
  ExpectProperty([] {
    Texts texts;
    std::vector<std::string> model;
    for (int step = 0; step < 40; ++step) {
      const int action = Draw(0, 7);
      if (action == 0) {
        texts.clear();
        model.clear();
      } else if (action == 1) {
        Texts other(Draw(0, 4), "replaced");
        other = texts;
        RC_ASSERT(other == texts);
        texts = std::move(other);
      } else if (action == 2) {
        Texts other = std::move(texts);
        texts = other;
        other.push_back("only in the other");
        RC_ASSERT(other != texts);
      } else if (action == 3 && !model.empty()) {
        texts.push_back(texts.front());
        model.push_back(model.front());
      } else {
        model.emplace_back(step + 20, 'x');  // On the heap, where sanitizers watch it.
        texts.push_back(model.back());
        RC_ASSERT(texts.back() == model.back());
      }
      RC_ASSERT(std::ranges::equal(texts, model));
      RC_ASSERT(texts == Texts(model));
    }
  });
}

}  // namespace
}  // namespace gradkv
