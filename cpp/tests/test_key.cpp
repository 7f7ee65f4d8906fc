#include <cmath>
#include <set>
#include <vector>

#include "check.h"
#include "core/key.h"

namespace flag_gems {
namespace {

struct Tensor {
  std::vector<std::int64_t> sizes{4, 8};
  std::vector<std::int64_t> strides{8, 1};
  std::int64_t kind = 0;
  std::uintptr_t address = 4096;
  const void* storage = nullptr;
  bool written = false;
};

template <class Add>
Key key_of(const Add& add) {
  static KeyBuilder builder;
  builder.clear();
  add(builder);
  return builder.finish();
}

Key tensors(const std::vector<Tensor>& all) {
  return key_of([&](KeyBuilder& builder) {
    for (const Tensor& t : all) builder.tensor({t.sizes, t.strides, t.kind, t.address, t.storage}, t.written);
  });
}

Key number(Number value) {
  return key_of([&](KeyBuilder& builder) { builder.number(value); });
}

Key runtime(Number value) {
  return key_of([&](KeyBuilder& builder) { builder.runtime_number(value); });
}

bool all_differ(const std::vector<Key>& keys) {
  std::set<std::size_t> hashes;
  for (const Key& key : keys) hashes.insert(KeyHash()(key));
  return hashes.size() == keys.size();
}

void numbers_differ_by_type_and_by_every_bit() {
  check(
      all_differ({number(true), number(1L), number(1.0), number(0.0), number(-0.0), number(0L), number(2L)}));
  check(number(std::nan("")) == number(std::nan("")));
}

void a_runtime_number_shows_only_its_type_and_its_range() {
  check(runtime(0.5) == runtime(1e-9));
  check(all_differ({runtime(0.5), runtime(-0.5), runtime(std::nan("")), runtime(65504.0), runtime(65505.0)}));
  check(all_differ({runtime(0.0), runtime(1.0), runtime(2.0), runtime(2L), runtime(1L), runtime(true)}));
}

void tensors_differ_by_metadata_and_alignment_but_not_by_address() {
  check(tensors({{}}) == tensors({{.address = 8192}}));
  check(all_differ({tensors({{}}), tensors({{.sizes = {8, 4}}}), tensors({{.strides = {1, 4}}}),
                    tensors({{.kind = 1}}), tensors({{.address = 4098}}), tensors({{.address = 4100}}),
                    tensors({{.sizes = {4, 8, 1}, .strides = {8, 1, 1}}})}));
}

void sharing_storage_counts_only_with_a_written_tensor() {
  const int one = 0;
  const int other = 0;
  const auto call = [&](const void* storage, std::uintptr_t out, std::uintptr_t in, bool written) {
    return tensors(
        {{.address = in, .storage = storage}, {.address = out, .storage = &one, .written = written}});
  };
  check(call(&one, 4096, 4096, false) == call(&other, 4096, 8192, false));
  check(call(&other, 4096, 4096, true) == call(&other, 4096, 8192, true));
  check(call(&one, 4096, 4128, true) == call(&one, 8192, 8224, true));
  check(all_differ({call(&other, 4096, 4096, true), call(&one, 4096, 4096, true),
                    call(&one, 4096, 4128, true), call(&one, 4128, 4096, true)}));
}

void neighbouring_arguments_do_not_run_together() {
  const auto texts = [](const char* first, const char* second) {
    return key_of([&](KeyBuilder& builder) { builder.text(first), builder.text(second); });
  };
  const auto lists = [](std::size_t first) {
    return key_of([&](KeyBuilder& builder) {
      for (const std::size_t length : {first, 2 - first}) {
        builder.list(length);
        for (std::size_t i = 0; i < length; ++i) builder.none();
      }
    });
  };
  check(all_differ({texts("ab", ""), texts("a", "b"), texts("", "ab"), lists(0), lists(1), lists(2)}));
}

}  // namespace
}  // namespace flag_gems

int main() {
  flag_gems::numbers_differ_by_type_and_by_every_bit();
  flag_gems::a_runtime_number_shows_only_its_type_and_its_range();
  flag_gems::tensors_differ_by_metadata_and_alignment_but_not_by_address();
  flag_gems::sharing_storage_counts_only_with_a_written_tensor();
  flag_gems::neighbouring_arguments_do_not_run_together();
}
