// Puts a message and its payload into a gRPC buffer, and takes them out again. What travels is
// ordinary protobuf, but a `bytes` field would cost a copy on each side, so that one is done here.
#pragma once

#include <google/protobuf/message_lite.h>

#include <span>

#include "proto/contract.h"
#include "proto/payload.h"

namespace grpc {
class ByteBuffer;
}

namespace gradkv::wire {

grpc::ByteBuffer Frame(const google::protobuf::MessageLite& message,
                       std::span<const Piece> payload = {});
grpc::ByteBuffer Frame(std::string serialized, std::span<const Piece> payload);

// Throws kInvalidArgument for what is not such a message.
Payload Unframe(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message,
                std::size_t max_header_bytes = kMaxMessageBytes);

}  // namespace gradkv::wire
