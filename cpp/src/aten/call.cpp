#include "aten/call.h"

#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/version.h>

#include <algorithm>

#include "aten/numbers.h"

namespace flag_gems {
namespace {

// Small fields, a byte each, as one word.
template <class... Fields>
std::int64_t packed(Fields... fields) {
  static_assert(sizeof...(fields) <= sizeof(std::int64_t));
  std::uint64_t word = 0;
  ((word = word << 8U | static_cast<std::uint8_t>(fields)), ...);
  return static_cast<std::int64_t>(word);
}

std::int64_t bits(c10::DispatchKeySet keys) { return static_cast<std::int64_t>(keys.raw_repr()); }

// Recent versions of torch have dropped named tensors.
bool has_names(const auto& impl) {
  if constexpr (requires { impl.has_named_tensor_meta(); }) return impl.has_named_tensor_meta();
  return false;
}

bool add_tensor(const at::Tensor& tensor, bool written, KeyBuilder& key) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!impl.has_storage() || impl.is_nested() || impl.is_python_dispatch() || tensor._is_zerotensor() ||
      impl.key_set().has(c10::DispatchKey::Functionalize) || impl.has_symbolic_sizes_strides() ||
      has_names(impl)) {
    return false;
  }
  // From the storage, as a tensor with no elements reports none. Asking to write ends a copy-on-write share.
  const c10::Storage& storage = impl.unsafe_storage();
  const auto base = reinterpret_cast<std::uintptr_t>(written ? storage.mutable_data() : storage.data());
  if (base == 0 && impl.numel() != 0) return false;  // FSDP frees a parameter's memory and keeps its shape.
  const c10::Device device = impl.device();
  const c10::IntArrayRef sizes = impl.sizes();
  const c10::IntArrayRef strides = impl.strides();
  key.tensor(
      {.sizes = {sizes.data(), sizes.size()},
       .strides = {strides.data(), strides.size()},
       .kind = packed(tensor.scalar_type(), device.type(), device.index(), impl.is_neg(), impl.is_conj()),
       .address = base + (impl.storage_offset() * impl.itemsize()),
       .storage = storage.unsafeGetStorageImpl()},
      written);
  return true;
}

bool is_real_number(const c10::IValue& value) {
  if (!is_wrapped_number(value)) return value.isInt() || value.isDouble() || value.isBool();
  const c10::ScalarType type = value.toTensor().scalar_type();
  return type == c10::kDouble || type == c10::kLong || type == c10::kBool;
}

bool add_value(const c10::IValue& value, Role role, KeyBuilder& key, SlotList& slots) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
    key.none();
  } else if (is_real_number(value)) {
    if (role.runtime_scalar) {
      slots.push_back(&value);
      key.runtime_number(to_number(value));
    } else {
      key.number(to_number(value));
    }
  } else if (value.isTensor()) {
    slots.push_back(&value);
    return !is_wrapped_number(value) && add_tensor(value.toTensor(), role.written, key);
  } else if (value.isList()) {
    const c10::ArrayRef<c10::IValue> items = value.toListRef();
    key.list(items.size());
    return std::ranges::all_of(items,
                               [&](const c10::IValue& item) { return add_value(item, role, key, slots); });
  } else if (value.isGenerator()) {
    slots.push_back(&value);
    key.fact(packed(value.toGenerator().device().type()));
  } else if (value.isString()) {
    key.text(value.toStringRef());
  } else if (value.isDevice()) {
    key.fact(packed(value.toDevice().type(), value.toDevice().index()));
  } else {
    return false;
  }
  return true;
}

bool tf32_allowed() {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 210
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
#elif TORCH_VERSION_MINOR == 9
  return at::globalContext().float32Precision("cuda", "matmul") == "tf32";
#else
  return at::globalContext().allowTF32CuBLAS();
#endif
}

}  // namespace

bool add_arguments(c10::ArrayRef<c10::IValue> arguments, const std::vector<Role>& roles, KeyBuilder& key,
                   SlotList& slots) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!add_value(arguments[i], roles[i], key, slots)) return false;
  }
  return true;
}

void add_torch_settings(KeyBuilder& key) {
  key.fact(packed(tf32_allowed(), at::globalContext().deterministicAlgorithms(),
                  c10::get_default_dtype_as_scalartype()));
}

void add_surroundings(Slots tensors, KeyBuilder& key) {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  key.fact(bits(local.included_));
  key.fact(bits(local.excluded_));

  at::Context& context = at::globalContext();
  key.fact(packed(c10::GradMode::is_enabled(), context.userEnabledFlashSDP(), context.userEnabledMathSDP(),
                  context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP(),
                  c10::AutogradState::get_tls_state().get_fw_grad_mode()));
  std::uint64_t priorities = 0;
  for (const auto backend : context.sDPPriorityOrder()) {
    priorities = priorities << 8U | static_cast<std::uint8_t>(backend);
  }
  key.fact(static_cast<std::int64_t>(priorities));

  for (const c10::IValue* slot : tensors) {
    const at::Tensor& tensor = slot->toTensor();
    // Python tells arguments apart by identity, so which of them are one tensor matters too.
    const auto* first = std::ranges::find_if(
        tensors, [&](const c10::IValue* other) { return other->toTensor().is_same(tensor); });
    key.fact(packed(first - tensors.begin(), tensor.requires_grad(), tensor._fw_grad(0).defined()));
  }
}

}  // namespace flag_gems
