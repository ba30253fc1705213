#include "proto/frame.h"

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>

namespace gradkv::wire {
namespace {

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

constexpr std::uint64_t kPayloadTag = (15 << 3) | kSized;

// A slice of its own costs more than copying a smaller piece does.
constexpr std::size_t kBorrowFromBytes = 4096;

void PutVarint(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

std::uint64_t TakeVarint(Payload& in) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    std::uint8_t byte = 0;
    in.CopyTo(&byte, 1);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  throw Malformed("it is not protobuf");
}

grpc::Slice Borrow(const Piece& piece) {
  using Owner = std::shared_ptr<const void>;
  return {const_cast<std::byte*>(piece.bytes.data()), piece.bytes.size(),
          [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(piece.owner)};
}

void CopyField(std::uint64_t tag, Payload& in, std::string& out) {
  PutVarint(out, tag);
  switch (tag & 7) {
    case kVarint:
      return PutVarint(out, TakeVarint(in));
    case kFixed64:
      return in.AppendTo(out, 8);
    case kFixed32:
      return in.AppendTo(out, 4);
    case kSized: {
      const std::uint64_t size = TakeVarint(in);
      PutVarint(out, size);
      return in.AppendTo(out, size);
    }
    default:
      throw Malformed("it is not protobuf");
  }
}

}  // namespace

grpc::ByteBuffer Frame(const google::protobuf::MessageLite& message,
                       std::span<const Piece> payload) {
  return Frame(message.SerializeAsString(), payload);
}

grpc::ByteBuffer Frame(std::string serialized, std::span<const Piece> payload) {
  std::string copied = std::move(serialized);
  std::size_t size = 0;
  for (const Piece& piece : payload) size += piece.bytes.size();
  if (size > 0) {
    PutVarint(copied, kPayloadTag);
    PutVarint(copied, size);
  }
  std::vector<grpc::Slice> slices;
  for (const Piece& piece : payload) {
    if (piece.bytes.size() < kBorrowFromBytes) {
      copied.append(reinterpret_cast<const char*>(piece.bytes.data()), piece.bytes.size());
      continue;
    }
    if (!copied.empty()) slices.emplace_back(std::exchange(copied, {}));
    slices.push_back(Borrow(piece));
  }
  if (!copied.empty() || slices.empty()) slices.emplace_back(copied);
  return {slices.data(), slices.size()};
}

Payload Unframe(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message,
                std::size_t max_header_bytes) {
  auto slices = std::make_shared<std::vector<grpc::Slice>>();
  if (!buffer.Dump(slices.get()).ok()) throw Malformed("it cannot be read");
  std::vector<Bytes> runs;
  runs.reserve(slices->size());
  for (const grpc::Slice& slice : *slices) {
    runs.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
  }

  Payload in(std::exchange(runs, {}), nullptr);
  std::string others;
  while (in.left() > 0) {
    const std::uint64_t tag = TakeVarint(in);
    if (tag != kPayloadTag) {
      CopyField(tag, in, others);
      continue;
    }
    runs.clear();  // In protobuf the last of a repeated field counts.
    in.Read(TakeVarint(in), [&runs](std::size_t /*offset*/, Bytes run) { runs.push_back(run); });
  }
  if (others.size() > max_header_bytes)
    throw Malformed("it has over {} bytes outside its payload", max_header_bytes);
  if (!message.ParseFromString(others)) throw Malformed("it is not a {}", message.GetTypeName());
  return {std::move(runs), std::move(slices)};
}

}  // namespace gradkv::wire
