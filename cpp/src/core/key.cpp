#include "core/key.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace flag_gems {
namespace {

constexpr std::uintptr_t kAlignment = 16;

// A planner knows which two of these a run-time number lies between. runtime/specs.py has the same list.
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kFloatMax = 0x1.fffffep127;
constexpr double kBfloatMax = 0x1.fep127;
constexpr std::array<double, 21> kEdges = {-kInfinity, -kFloatMax, -kBfloatMax, -0x1p63, -0x1p31,    -65504,
                                           -32768,     -255,       -128,        -1,      0,          1,
                                           127,        255,        32767,       65504,   0x1p31 - 1, 0x1p63,
                                           kBfloatMax, kFloatMax,  kInfinity};

enum Tag : std::uint8_t { kNone, kList, kText, kNumber, kRuntimeNumber, kTensor, kFact, kOverlap };

std::int64_t tagged(Tag tag, std::size_t detail = 0) { return static_cast<std::int64_t>(detail << 8U | tag); }

}  // namespace

std::size_t KeyHash::operator()(const Key& key) const noexcept {
  std::uint64_t hash = 0;
  for (const std::int64_t word : key) {
    hash = (std::rotl(hash, 23) ^ static_cast<std::uint64_t>(word)) * 0x9E3779B97F4A7C15;
  }
  return hash;
}

void KeyBuilder::clear() {
  key_.clear();
  tensors_.clear();
  writes_ = false;
}

void KeyBuilder::none() { key_.push_back(tagged(kNone)); }

void KeyBuilder::list(std::size_t length) { key_.push_back(tagged(kList, length)); }

void KeyBuilder::text(std::string_view text) {
  key_.push_back(tagged(kText, text.size()));
  key_.insert(key_.end(), text.begin(), text.end());
}

void KeyBuilder::number(const Number& number) {
  const double* real = std::get_if<double>(&number);
  key_.push_back(tagged(kNumber, number.index()));
  key_.push_back(real != nullptr ? std::bit_cast<std::int64_t>(*real) : as<std::int64_t>(number));
}

void KeyBuilder::runtime_number(const Number& number) {
  const auto value = as<double>(number);
  key_.push_back(tagged(kRuntimeNumber, number.index()));
  const auto [first, last] = std::ranges::equal_range(kEdges, value);
  key_.push_back(std::isnan(value) ? -1 : (first - kEdges.begin()) + (last - kEdges.begin()));
}

void KeyBuilder::tensor(const TensorFacts& tensor, bool written) {
  key_.push_back(tagged(kTensor, (tensor.sizes.size() * kAlignment) + (tensor.address % kAlignment)));
  key_.push_back(tensor.kind);
  for (std::size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    key_.push_back(tensor.sizes[dim]);
    key_.push_back(tensor.strides[dim]);
  }
  tensors_.push_back({.storage = tensor.storage, .address = tensor.address, .written = written});
  writes_ |= written;
}

void KeyBuilder::fact(std::int64_t value) {
  key_.push_back(tagged(kFact));
  key_.push_back(value);
}

const Key& KeyBuilder::finish() {
  if (writes_) add_overlaps();
  return key_;
}

// Where each tensor lies from the first written one in its storage.
void KeyBuilder::add_overlaps() {
  for (auto tensor = tensors_.begin(); tensor != tensors_.end(); ++tensor) {
    const auto written = std::ranges::find_if(
        tensors_, [&](const Placement& other) { return other.written && other.storage == tensor->storage; });
    if (written == tensors_.end() || written == tensor) continue;
    key_.push_back(tagged(kOverlap, tensor - tensors_.begin()));
    key_.push_back(written - tensors_.begin());
    key_.push_back(static_cast<std::int64_t>(tensor->address - written->address));
  }
}

}  // namespace flag_gems
