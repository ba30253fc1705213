// The framing that bypasses protobuf, against protobuf itself; and the conversions beside it.
#include "proto/frame.h"

#include <grpcpp/support/byte_buffer.h>
#include <gtest/gtest.h>

#include <cctype>
#include <cmath>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "proto/contract.h"
#include "proto/convert.h"
#include "tests/conformance/expect.h"
#include "tests/conformance/rules.h"

namespace gradkv::wire {
namespace {

using conformance::ExpectError;
using enum ErrorCode;
using namespace std::string_literals;

std::string Noise(std::mt19937& random, std::size_t size) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

// Around the sizes at which a length takes another byte, and at which a piece is borrowed.
std::size_t AnySize(std::mt19937& random) {
  const std::vector<std::size_t> sizes = {0, 1, 127, 128, 4095, 4096, 16383, 16384, 70'001};
  return sizes[random() % sizes.size()];
}

v1::WorkerMessage AnyMessage(std::mt19937& random) {
  v1::WorkerMessage message;
  const auto kind = random() % 4;
  if (kind == 0) {
    message.mutable_hello()->set_job(Noise(random, random() % 200));
    message.mutable_hello()->set_attempt(random());
  } else if (kind == 1) {
    *message.mutable_parts()->add_optimizers() = Encode(Optimizer(Adam{}));
    for (auto left = random() % 20; left > 0; --left) {
      v1::Part& part = *message.mutable_parts()->add_parts();
      part.set_key(random());
      part.set_round(~std::uint64_t{0} >> (random() % 64));
    }
  } else if (kind == 2) {
    message.mutable_goodbye();
  }
  return message;
}

std::vector<grpc::Slice> SlicesOf(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  EXPECT_TRUE(buffer.Dump(&slices).ok());
  return slices;
}

std::string Joined(const grpc::ByteBuffer& buffer) {
  std::string bytes;
  for (const grpc::Slice& slice : SlicesOf(buffer)) bytes.append(slice.begin(), slice.end());
  return bytes;
}

// As a network may deliver it: in slices of any size, empty ones included.
grpc::ByteBuffer Cut(const std::string& bytes, std::mt19937& random) {
  const std::size_t longest = std::size_t{1} << (random() % 16);
  std::vector<grpc::Slice> slices;
  for (std::size_t at = 0; at < bytes.size() || slices.empty(); at += slices.back().size()) {
    slices.emplace_back(bytes.substr(at, random() % (longest + 1)));
  }
  return {slices.data(), slices.size()};
}

// The whole message as Unframe sees it, in protobuf's spelling. Nothing if it is refused.
std::optional<std::string> Unframed(const std::string& bytes, std::mt19937& random) {
  v1::WorkerMessage message;
  try {
    Payload payload = Unframe(Cut(bytes, random), message);  // It must outlive the buffer.
    EXPECT_EQ(message.payload(), "");
    while (payload.left() > 0) {
      payload.AppendTo(*message.mutable_payload(), 1 + (random() % payload.left()));
    }
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), kInvalidArgument);
    return std::nullopt;
  }
  return message.SerializeAsString();
}

std::optional<std::string> Parsed(const std::string& bytes) {
  v1::WorkerMessage message;
  if (!message.ParseFromString(bytes)) return std::nullopt;
  return message.SerializeAsString();
}

TEST(Frame, GivesTheBytesThatProtobufWould) {
  std::mt19937 random(1);
  for (int i = 0; i < 300; ++i) {
    v1::WorkerMessage message = AnyMessage(random);
    std::vector<Piece> pieces;
    std::string payload;
    for (auto left = random() % 5; left > 0; --left) {
      const std::string bytes = Noise(random, AnySize(random));
      payload += bytes;
      pieces.push_back(Piece::Owning(bytes));
    }
    const std::string framed = Joined(Frame(message, pieces));
    message.set_payload(payload);
    ASSERT_TRUE(framed == message.SerializeAsString()) << "case " << i;
  }
}

TEST(Frame, BorrowsALargePieceAndHoldsItsOwnerUntilTheBufferGoes) {
  std::vector<Piece> pieces = {Piece::Owning(std::string(kChunkBytes, 'x'))};
  const void* const data = pieces[0].bytes.data();
  const std::weak_ptr<const void> owner = pieces[0].owner;
  grpc::ByteBuffer buffer = Frame(v1::ServerMessage(), pieces);
  pieces.clear();
  EXPECT_EQ(SlicesOf(buffer).back().begin(), data);
  EXPECT_FALSE(owner.expired());
  buffer.Clear();
  EXPECT_TRUE(owner.expired());
}

TEST(Unframe, ReadsWhatProtobufWroteHoweverItIsCut) {
  std::mt19937 random(2);
  for (int i = 0; i < 300; ++i) {
    v1::WorkerMessage message = AnyMessage(random);
    message.set_payload(Noise(random, AnySize(random)));
    const std::string bytes = message.SerializeAsString();
    ASSERT_TRUE(Unframed(bytes, random) == bytes) << "case " << i;
  }
}

TEST(Unframe, LeavesThePayloadWhereItArrived) {
  const std::vector<Piece> pieces = {Piece::Owning(std::string(kChunkBytes, 'x'))};
  v1::ServerMessage message;
  Payload payload = Unframe(Frame(message, pieces), message);
  std::vector<const std::byte*> runs;
  payload.Read(kChunkBytes, [&](std::size_t /*offset*/, Bytes run) { runs.push_back(run.data()); });
  EXPECT_EQ(runs, std::vector{pieces[0].bytes.data()});
}

TEST(Unframe, TakesFieldsInAnyOrderRepeatedOrUnknown) {
  // Field 20 in each wire type, then the payload's own number as a varint, then an empty payload.
  const std::vector<std::string> odd = {"\xa0\x01\x96\x01", "\xa1\x01qrstuvwx", "\xa2\x01\x02hi",
                                        "\xa5\x01wxyz",     "\x78\x05",         "\x7a\x00"s};
  std::mt19937 random(3);
  for (int i = 0; i < 300; ++i) {
    std::string bytes;
    for (int part = 0; part < 3; ++part) {
      v1::WorkerMessage message = AnyMessage(random);
      if (random() % 2 == 0) message.set_payload(Noise(random, random() % 200));
      bytes += message.SerializeAsString();
      if (random() % 2 == 0) bytes += odd[random() % odd.size()];
    }
    ASSERT_TRUE(Parsed(bytes).has_value());
    ASSERT_EQ(Unframed(bytes, random), Parsed(bytes)) << "case " << i;
  }
}

TEST(Unframe, RefusesTheTruncationsThatProtobufDoes) {
  std::mt19937 random(4);
  for (int i = 0; i < 20; ++i) {
    v1::WorkerMessage message = AnyMessage(random);
    message.set_payload(Noise(random, 130));
    for (std::string bytes = message.SerializeAsString(); !bytes.empty(); bytes.pop_back()) {
      ASSERT_EQ(Unframed(bytes, random), Parsed(bytes)) << "case " << i << ", " << bytes.size();
    }
  }
}

TEST(Unframe, RefusesLengthsAndNumbersWithoutEnd) {
  const std::string largest = std::string(9, '\xff') + '\x01';
  std::mt19937 random(5);
  for (const std::string& bytes :
       {'\x7a' + largest, '\x0a' + largest, '\x08' + std::string(11, '\x80'),
        std::string(11, '\x80'), "\x00\x00"s, "\x0e"s, "\x0f"s, "\x0c"s}) {
    ASSERT_EQ(Parsed(bytes), std::nullopt);
    EXPECT_EQ(Unframed(bytes, random), std::nullopt) << testing::PrintToString(bytes);
  }
}

// It may be stricter: protobuf also skips groups, which proto3 never writes.
TEST(Unframe, NeverReadsJunkOtherwiseThanProtobuf) {
  testing::internal::CaptureStderr();  // Protobuf logs what it refuses.
  const std::shared_ptr<void> release(nullptr,
                                      [](void*) { testing::internal::GetCapturedStderr(); });
  std::mt19937 random(6);
  int accepted = 0;
  constexpr int kCases = 5000;
  for (int i = 0; i < kCases; ++i) {
    v1::WorkerMessage message = AnyMessage(random);
    message.set_payload(Noise(random, 1 + (random() % 20)));
    std::string bytes =
        i % 4 == 0 ? Noise(random, 1 + (random() % 12)) : message.SerializeAsString();
    for (auto left = 1 + (random() % 3); left > 0; --left) {
      bytes[random() % bytes.size()] = static_cast<char>(random());
    }
    if (const std::optional<std::string> read = Unframed(bytes, random)) {
      ASSERT_EQ(read, Parsed(bytes)) << testing::PrintToString(bytes);
      ++accepted;
    }
  }
  EXPECT_GT(accepted, kCases / 10);
  EXPECT_LT(accepted, kCases * 9 / 10);
}

TEST(Payload, SaysByHowMuchItIsTooShortOrTooLong) {
  const Piece first = Piece::Owning("abc");
  const Piece second = Piece::Owning("defg");
  Payload payload({first.bytes, {}, second.bytes}, nullptr);
  std::string read(5, ' ');
  payload.CopyTo(read.data(), read.size());
  EXPECT_EQ(read, "abcde");
  ExpectError(kInvalidArgument, {"2 bytes too many"}, [&] { payload.ExpectEnd(); });
  ExpectError(kInvalidArgument, {"3 bytes early"}, [&] { payload.AppendTo(read, 5); });
  payload.AppendTo(read, 2);
  EXPECT_EQ(read, "abcdefg");
  EXPECT_NO_THROW(payload.ExpectEnd());
}

TEST(Convert, EachDtypeHasTheNameThatTheContractGivesIt) {
  for (int number = 1; number <= v1::DType_MAX; ++number) {
    const auto sent = static_cast<v1::DType>(number);
    std::string name = "DTYPE_" + std::string(DTypeName(Decode(sent)));
    for (char& c : name) c = static_cast<char>(std::toupper(c));
    EXPECT_EQ(name, v1::DType_Name(sent));
    EXPECT_EQ(Encode(Decode(sent)), sent);
  }
  for (const int number : {0, -1, v1::DType_MAX + 1}) {
    ExpectError(kInvalidArgument, {"dtype"}, [&] { Decode(static_cast<v1::DType>(number)); });
  }
}

v1::Optimizer Spelt(const std::string& rule, const std::map<std::string, double>& settings) {
  v1::Optimizer message;
  message.set_rule(rule);
  for (const auto& [name, value] : settings) {
    v1::Optimizer::Setting& setting = *message.add_settings();
    setting.set_name(name);
    setting.set_value(value);
  }
  return message;
}

TEST(Convert, EveryRuleAndOptionSurvivesTheWire) {
  std::vector<Optimizer> rules = conformance::EveryOption();
  rules.insert(rules.end(), {Sum{}, AdamW{.lr = 1.0 / 3, .master_weights = true}});
  for (const Optimizer& rule : rules) {
    v1::Optimizer arrived;
    ASSERT_TRUE(arrived.ParseFromString(Encode(rule).SerializeAsString()));
    EXPECT_TRUE(Decode(arrived) == rule) << arrived.ShortDebugString();
  }
}

TEST(Convert, SettingsThatAreLeftOutHaveTheirDefaults) {
  EXPECT_TRUE(Decode(Spelt("AdaGrad", {})) == Optimizer(AdaGrad{}));
  EXPECT_TRUE(Decode(Spelt("Adam", {{"beta2", 0.5}, {"amsgrad", 1}})) ==
              Optimizer(Adam{.beta2 = 0.5, .amsgrad = true}));
}

TEST(Convert, AnUnknownOrImpossibleRuleIsRefusedByName) {
  ExpectError(kInvalidArgument, {"Shampoo"}, [] { Decode(Spelt("Shampoo", {})); });
  ExpectError(kInvalidArgument, {"not a rule"}, [] { Decode(Spelt("", {})); });
  ExpectError(kInvalidArgument, {"SGD", "beta1"}, [] { Decode(Spelt("SGD", {{"beta1", 0.5}})); });
  ExpectError(kInvalidArgument, {"lr"}, [] { Decode(Spelt("SGD", {{"lr", kNoClip}})); });
  ExpectError(kInvalidArgument, {"eps"}, [] { Decode(Spelt("Adam", {{"eps", std::nan("")}})); });
}

TEST(Convert, AFailureKeepsItsCodeIfTheStoreHasIt) {
  const std::vector<ErrorCode> codes = {kCancelled,         kInvalidArgument,    kDeadlineExceeded,
                                        kNotFound,          kAlreadyExists,      kPermissionDenied,
                                        kResourceExhausted, kFailedPrecondition, kAborted,
                                        kUnimplemented,     kInternal,           kUnavailable,
                                        kDataLoss};
  for (const ErrorCode code : codes) {
    const Error arrived = Decode(Encode(Error(code, "the cause")));
    EXPECT_EQ(arrived.code(), code);
    EXPECT_STREQ(arrived.what(), "the cause");
  }
  for (const std::uint32_t number : {0U, 2U, 11U, 16U, 17U, ~0U}) {
    EXPECT_EQ(DecodeCode(number), kInternal) << number;
  }
}

TEST(Convert, AFailureFromElsewhereIsEscapedAndBounded) {
  v1::Failure message;
  message.set_message("one\ntwo \x1b[2J \xff");
  EXPECT_STREQ(Decode(message).what(), R"(one\x0atwo \x1b[2J \xff)");
  const std::string endless(1 << 20, 'x');
  message.set_message(endless);
  EXPECT_EQ(Decode(message).what(), endless.substr(0, kMaxFailureBytes));
  EXPECT_EQ(Encode(Error(kInternal, endless)).message().size(), kMaxFailureBytes);
}

}  // namespace
}  // namespace gradkv::wire
