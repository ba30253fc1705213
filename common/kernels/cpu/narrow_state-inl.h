// narrow_state.h's rounding, for a block at a time. Like vectors-inl.h, this has no include guard.

using Bits = hn::RebindToUnsigned<Floats>;
using Codes = hn::Rebind<std::uint8_t, Floats>;
constexpr std::size_t kBlockVectors = narrow::kBlock / kLanes;

// One slot's array, and how this pass rounds it.
class NarrowArray {
 public:
  HWY_INLINE NarrowArray(const Pass& pass, int slot)
      : codes_(static_cast<std::uint8_t*>(pass.state[slot])),
        size_(pass.state_size),
        origin_(pass.origin),
        slot_(slot),
        is_8_bit_(pass.step.state_dtype == StateDType::k8Bit),
        noise_(pass.step, slot) {}

  // Both take whole blocks.
  HWY_INLINE void Read(std::size_t begin, std::size_t end, float* to) const {
    for (; begin < end; begin += narrow::kBlock, to += narrow::kBlock) {
      if (!is_8_bit_) {
        ReadBFloat16(begin, to);
      } else if (narrow::IsSigned(slot_)) {
        Read8</*kSigned=*/true>(begin, to);
      } else {
        Read8</*kSigned=*/false>(begin, to);
      }
    }
  }

  HWY_INLINE void Write(std::size_t begin, std::size_t end, float* from) const {
    if (end > size_) std::fill(from + (size_ - begin), from + (end - begin), 0.0F);
    const auto strides = hn::Iota(Bits(), 0) * hn::Set(Bits(), noise_.stride());
    for (; begin < end; begin += narrow::kBlock, from += narrow::kBlock) {
      const auto noise = strides + hn::Set(Bits(), noise_.At(origin_ + begin));
      if (!is_8_bit_) {
        WriteBFloat16(begin, from, noise);
      } else if (narrow::IsSigned(slot_)) {
        Write8</*kSigned=*/true>(begin, from, noise);
      } else {
        Write8</*kSigned=*/false>(begin, from, noise);
      }
    }
  }

 private:
  using Word = hn::Vec<Words>;

  HWY_INLINE std::uint16_t* halves() const { return reinterpret_cast<std::uint16_t*>(codes_); }
  HWY_INLINE std::uint16_t& ScaleAt(std::size_t begin) const {
    return halves()[(narrow::Padded(size_) / 2) + (begin / narrow::kBlock)];
  }

  static HWY_INLINE Word BitsAt(const float* from, std::size_t vector) {
    return hn::BitCast(Words(), hn::Load(Floats(), from + (vector * kLanes)));
  }

  // It moves `noise` on to the next vector.
  template <int kShift>
  HWY_INLINE Word Round(Word bits, hn::Vec<Bits>& noise) const {
    const Words d;
    const Word magnitude = hn::Min(hn::And(bits, hn::Set(d, ~narrow::kSign)), hn::Set(d, narrow::kQuietNan));
    const Word below = hn::BitCast(d, hn::ShiftRight<32 - kShift>(noise));
    noise = noise + hn::Set(Bits(), noise_.stride() * static_cast<std::uint32_t>(kLanes));
    return hn::ShiftRight<kShift>(magnitude + below);
  }

  HWY_INLINE void ReadBFloat16(std::size_t begin, float* to) const {
    hwy::Prefetch(halves() + begin + kPrefetchBytes);
    hwy::Prefetch(halves() + begin + kPrefetchBytes + (kLineBytes / 2));
    for (std::size_t i = 0; i < narrow::kBlock; i += kLanes) {
      hn::Store(BFloat16::Decode(hn::LoadU(Halves(), halves() + begin + i)), Floats(), to + i);
    }
  }

  HWY_INLINE void WriteBFloat16(std::size_t begin, const float* from, hn::Vec<Bits> noise) const {
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      const Word bits = BitsAt(from, i);
      const Word sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 0x8000));
      hn::StoreU(hn::DemoteTo(Halves(), hn::Or(Round<16>(bits, noise), sign)), Halves(),
                 halves() + begin + (i * kLanes));
    }
  }

  template <bool kSigned>
  HWY_INLINE void Read8(std::size_t begin, float* to) const {
    const Words d;
    const Word scale = hn::Set(d, ScaleAt(begin));
    hwy::Prefetch(codes_ + begin + kPrefetchBytes);
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < narrow::kBlock; i += kLanes) {
      const Word stored = hn::PromoteTo(d, hn::LoadU(Codes(), codes_ + begin + i));
      const Word code = kSigned ? hn::And(stored, hn::Set(d, 0x7f)) : stored;
      Word bits = hn::IfThenZeroElse(code == hn::Zero(d), hn::ShiftLeft<narrow::kLevelShift>(code + scale));
      if constexpr (kSigned) bits = hn::Or(bits, hn::ShiftLeft<24>(stored - code));
      hn::Store(hn::BitCast(Floats(), bits), Floats(), to + i);
    }
  }

  template <bool kSigned>
  HWY_INLINE void Write8(std::size_t begin, const float* from, hn::Vec<Bits> noise) const {
    const Words d;
    Word levels[kBlockVectors];
    Word highest = hn::Zero(d);
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      levels[i] = Round<narrow::kLevelShift>(BitsAt(from, i), noise);
      highest = hn::Max(highest, levels[i]);
    }
    const Word scale = hn::Max(hn::MaxOfLanes(d, highest) - hn::Set(d, kSigned ? 127 : 255), hn::Zero(d));
    ScaleAt(begin) = static_cast<std::uint16_t>(hn::GetLane(scale));
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      Word code = hn::Max(levels[i] - scale, kSigned ? hn::Zero(d) : hn::Min(levels[i], hn::Set(d, 1)));
      if constexpr (kSigned) {
        code = hn::Or(code, hn::And(hn::ShiftRight<24>(BitsAt(from, i)), hn::Set(d, 0x80)));
      }
      hn::StoreU(hn::DemoteTo(Codes(), code), Codes(), codes_ + begin + (i * kLanes));
    }
  }

  std::uint8_t* codes_;
  std::size_t size_;
  std::size_t origin_;
  int slot_;
  bool is_8_bit_;
  narrow::Noise noise_;
};
