// narrow_state.h's formats, a bundle at a time. Like vectors-inl.h, this has no include guard.

using Bits = hn::RebindToUnsigned<Floats>;
constexpr std::size_t kBundleLanes = kBundle * kLanes;
constexpr std::size_t kStrip = 8 * narrow::kBlock;

// The noise of one bundle after another.
class NoiseBundles {
 public:
  HWY_INLINE NoiseBundles(const Pass& pass, std::size_t index) {
    const narrow::Noise noise(pass.step);
    next_ = hn::Set(Bits(), noise.At(pass.origin + index)) +
            (hn::Iota(Bits(), 0) * hn::Set(Bits(), noise.stride()));
    stride_ = hn::Set(Bits(), noise.stride() * static_cast<std::uint32_t>(kLanes));
  }

  // For so many bits that are dropped.
  template <int kShift>
  HWY_INLINE Bundle<hn::Vec<Bits>> Take() {
    Bundle<hn::Vec<Bits>> taken;
    for (auto& each : taken.at) {
      each = hn::ShiftRight<32 - kShift>(next_);
      next_ = next_ + stride_;
    }
    return taken;
  }

 private:
  hn::Vec<Bits> next_, stride_;
};

// One slot's array. Bundles of a strip are loaded and stored, and then the strip is ended.
template <StateDType kDType, int kSlot>
class NarrowArray {
 public:
  static constexpr bool k8Bit = kDType == StateDType::k8Bit;
  static constexpr int kShift = k8Bit ? narrow::kLevelShift : 16;

  HWY_INLINE explicit NarrowArray(const Pass& pass)
      : array_(pass.state[kSlot]), first_scale_(narrow::Padded(pass.state_size) / 2) {}

  HWY_INLINE V Load(std::size_t index) const {
    if constexpr (!k8Bit) return Decode<BFloat16>(Body{index}.Load(Halves(), array_));
    const Words d;
    const auto scale = hn::Set(d, ScaleAt(index));
    const auto codes = Body{index}.Load(
        hn::Rebind<std::conditional_t<kSigned, std::int8_t, std::uint8_t>, Floats>(), array_);
    V result;
    for (std::size_t i = 0; i < kBundle; ++i) {
      const auto stored = hn::PromoteTo(d, codes.at[i]);
      const auto code = kSigned ? hn::And(stored, hn::Set(d, 0x7f)) : stored;
      auto bits = hn::ShiftLeft<kShift>(code + scale);
      if constexpr (kSigned) {
        bits =
            hn::Or(hn::IfThenZeroElse(code == hn::Zero(d), bits), hn::And(stored, hn::SignBit(d)));
      }
      result.at[i] = hn::BitCast(Floats(), bits);
    }
    return result;
  }

  // In 8 bits it waits in `levels` for its block's scale.
  HWY_INLINE void Store(std::size_t index, V values, Bundle<hn::Vec<Bits>> noise,
                        std::uint16_t* levels) const {
    std::uint16_t* const to = k8Bit ? levels : static_cast<std::uint16_t*>(array_) + index;
    for (std::size_t i = 0; i < kBundle; ++i) {
      const auto given = hn::BitCast(Words(), kSigned ? values.at[i] : hn::Abs(values.at[i]));
      auto bits = hn::BitCast(Bits(), hn::Min(given, hn::Set(Words(), narrow::kQuietNan)));
      if constexpr (kSigned)
        bits = hn::Min(bits, hn::Set(Bits(), narrow::kSign | narrow::kQuietNan));
      const auto rounded = hn::BitCast(Words(), hn::ShiftRight<kShift>(bits + noise.at[i]));
      hn::StoreU(hn::DemoteTo(Halves(), rounded), Halves(), to + (i * kLanes));
    }
  }

  HWY_INLINE void End(std::size_t begin, std::size_t end, const std::uint16_t* levels) const {
    for (; k8Bit && begin < end; begin += narrow::kBlock, levels += narrow::kBlock) {
      Pack(begin, levels);
    }
  }

 private:
  static constexpr bool kSigned = !k8Bit || narrow::IsSigned(kSlot);

  HWY_INLINE std::uint16_t& ScaleAt(std::size_t index) const {
    return static_cast<std::uint16_t*>(array_)[first_scale_ + (index / narrow::kBlock)];
  }

  HWY_INLINE void Pack(std::size_t index, const std::uint16_t* levels) const {
    const hn::ScalableTag<std::uint16_t> d;
    const hn::RebindToSigned<decltype(d)> di;
    const hn::Rebind<std::uint8_t, decltype(d)> d8;
    constexpr std::size_t kStep = hn::MaxLanes(d);
    const auto magnitudes = [&](std::size_t i) HWY_ATTR {
      return kSigned ? hn::And(hn::LoadU(d, levels + i), hn::Set(d, 0x7ff))
                     : hn::LoadU(d, levels + i);
    };
    auto highest = magnitudes(0);
    for (std::size_t i = kStep; i < narrow::kBlock; i += kStep)
      highest = hn::Max(highest, magnitudes(i));
    const auto scale =
        hn::SaturatedSub(hn::MaxOfLanes(d, highest), hn::Set(d, kSigned ? 127 : 255));
    ScaleAt(index) = hn::GetLane(scale);
    for (std::size_t i = 0; i < narrow::kBlock; i += kStep) {
      auto codes = hn::SaturatedSub(magnitudes(i), scale);
      if constexpr (kSigned) {
        codes = hn::Or(codes, hn::ShiftRight<4>(hn::Xor(hn::LoadU(d, levels + i), magnitudes(i))));
      }
      hn::StoreU(hn::DemoteTo(d8, hn::BitCast(di, codes)), d8,
                 static_cast<std::uint8_t*>(array_) + index + i);
    }
  }

  void* array_;
  std::size_t first_scale_;
};
