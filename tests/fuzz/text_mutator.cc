// Changes to single bytes nearly always break a text's syntax. So half of the mutations keep it:
// they put in a number that lies at some limit, exchange words, or move whole lines.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>

namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_";

struct Run {
  std::size_t begin;
  std::size_t size;
};

// A run of those characters, or of any but those. It is empty if there is none.
Run AnyRun(std::string_view text, std::string_view set, bool of_others, std::minstd_rand& random) {
  const auto inside = [&](std::size_t at) {
    return at < text.size() && (set.find(text[at]) == std::string_view::npos) == of_others;
  };
  std::size_t begin = random() % text.size();
  while (begin < text.size() && !inside(begin)) ++begin;
  std::size_t end = begin;
  while (inside(end)) ++end;
  while (begin > 0 && inside(begin - 1)) --begin;
  return {begin, end - begin};
}

std::string AnyNumber(std::minstd_rand& random) {
  constexpr std::array kOdd = {"-1", "0.5", "1e-40", "1e39", "1e308", "nan", "inf"};
  if (random() % 8 == 0) return kOdd[random() % kOdd.size()];
  if (random() % 2 == 0) return std::to_string(random() % 9);
  return std::to_string((std::uint64_t{2} << (random() % 64)) + (random() % 3) - 1);
}

void Mutate(std::string& text, std::minstd_rand& random) {
  const auto any = [&](std::string_view set, bool of_others = false) {
    return AnyRun(text, set, of_others, random);
  };
  const auto copy = [&](Run run) { return text.substr(run.begin, run.size); };
  const auto choice = random() % 8;
  if (choice < 3) {
    const Run number = any(kDigits);
    text.replace(number.begin, number.size, choice == 0 ? copy(any(kDigits)) : AnyNumber(random));
  } else if (choice < 5) {
    const Run word = any(kLetters);
    text.replace(word.begin, word.size, copy(any(kLetters)));
  } else {
    const Run line = any("\n", /*of_others=*/true);
    const std::string moved = copy(line) + '\n';
    const std::size_t to = any("\n", /*of_others=*/true).begin;
    if (choice != 5) text.insert(to, moved);
    if (choice != 6) {
      text.erase(line.begin + (choice == 7 && to <= line.begin ? moved.size() : 0), moved.size());
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned int seed) {
  std::minstd_rand random(seed);
  if (size == 0 || random() % 2 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, data + size);
  Mutate(text, random);
  text.resize(std::min(text.size(), max_size));
  std::ranges::copy(text, data);
  return text.size();
}
// NOLINTEND(readability-identifier-naming)
