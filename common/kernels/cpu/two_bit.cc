// Highway compiles this file once for each instruction set.
#include "common/kernels/cpu/two_bit.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/kernels/cpu/two_bit.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradkv::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kCodesPerWord>;
using Words = hn::RebindToUnsigned<Floats>;
using Word = std::uint32_t;
using Group = std::array<float, kCodesPerWord>;  // The elements that share a word.

// Each element's high bit in the word, which says that it is not zero. The next lower is its sign.
static_assert(std::endian::native == std::endian::little);
constexpr std::array<Word, kCodesPerWord> kHighBits = {
    0x80,     0x20,     0x08,     0x02,     0x8000,     0x2000,     0x0800,     0x0200,
    0x800000, 0x200000, 0x080000, 0x020000, 0x80000000, 0x20000000, 0x08000000, 0x02000000};

HWY_INLINE void EncodeWord(const float* gradient, float* residual, float threshold,
                           std::byte* codes) {
  const Floats d;
  const Words du;
  const auto step = hn::Set(d, threshold);
  auto bits = hn::Zero(du);
  for (std::size_t i = 0; i < kCodesPerWord; i += hn::Lanes(d)) {
    const auto owed = hn::LoadU(d, residual + i) + hn::LoadU(d, gradient + i);
    const auto up = hn::Ge(owed, step);
    const auto down = hn::Le(owed, hn::Neg(step));
    hn::StoreU(hn::IfThenElse(up, owed - step, hn::IfThenElse(down, owed + step, owed)), d,
               residual + i);
    const auto high = hn::LoadU(du, &kHighBits[i]);
    bits = hn::Or(bits, hn::IfThenElseZero(hn::RebindMask(du, hn::Or(up, down)), high));
    bits = hn::Or(bits, hn::IfThenElseZero(hn::RebindMask(du, up), hn::ShiftRight<1>(high)));
  }
  const Word word = hn::GetLane(hn::SumOfLanes(du, bits));  // No two lanes share a bit.
  std::memcpy(codes, &word, sizeof word);
}

HWY_INLINE void DecodeWord(const std::byte* codes, float threshold, float* gradient) {
  const Floats d;
  const Words du;
  Word word = 0;
  std::memcpy(&word, codes, sizeof word);
  const auto bits = hn::Set(du, word);
  const auto step = hn::Set(d, threshold);
  for (std::size_t i = 0; i < kCodesPerWord; i += hn::Lanes(d)) {
    const auto high = hn::LoadU(du, &kHighBits[i]);
    const auto sent = hn::RebindMask(d, hn::TestBit(bits, high));
    const auto up = hn::RebindMask(d, hn::TestBit(bits, hn::ShiftRight<1>(high)));
    hn::StoreU(hn::IfThenElseZero(sent, hn::IfThenElse(up, step, hn::Neg(step))), d, gradient + i);
  }
}

void Encode(const float* gradient, float* residual, std::size_t size, float threshold,
            std::byte* codes) {
  std::size_t i = 0;
  for (; i + kCodesPerWord <= size; i += kCodesPerWord, codes += sizeof(Word)) {
    EncodeWord(gradient + i, residual + i, threshold, codes);
  }
  if (i == size) return;
  Group last_gradient = {};
  Group last_residual = {};
  std::copy(gradient + i, gradient + size, last_gradient.data());
  std::copy(residual + i, residual + size, last_residual.data());
  EncodeWord(last_gradient.data(), last_residual.data(), threshold, codes);
  std::copy_n(last_residual.data(), size - i, residual + i);
}

void Decode(const std::byte* codes, std::size_t size, float threshold, float* gradient) {
  std::size_t i = 0;
  for (; i + kCodesPerWord <= size; i += kCodesPerWord, codes += sizeof(Word)) {
    DecodeWord(codes, threshold, gradient + i);
  }
  if (i == size) return;
  Group last;
  DecodeWord(codes, threshold, last.data());
  std::copy_n(last.data(), size - i, gradient + i);
}

}  // namespace
}  // namespace gradkv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradkv {

HWY_EXPORT(Encode);
HWY_EXPORT(Decode);

void EncodeTwoBit(const float* gradient, float* residual, std::size_t size, float threshold,
                  std::byte* codes) {
  HWY_DYNAMIC_DISPATCH(Encode)(gradient, residual, size, threshold, codes);
}

void DecodeTwoBit(const std::byte* codes, std::size_t size, float threshold, float* gradient) {
  HWY_DYNAMIC_DISPATCH(Decode)(codes, size, threshold, gradient);
}

}  // namespace gradkv
#endif
