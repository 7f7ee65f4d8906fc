// The CUDA driver, loaded on first use, so that building needs no toolkit and importing needs no GPU.
#pragma once

#include <cstdint>

#include "core/tensor_map.h"

namespace flag_gems::cuda {

// Autograd's threads, like any new thread, may have no context yet.
void ensure_context(int device);

void encode_tensor_map(TensorMap& map, const TensorMapLayout& layout, std::uintptr_t address);

void launch(std::uintptr_t function, unsigned programs, unsigned threads, unsigned shared_memory,
            void* stream, void** parameters);

}  // namespace flag_gems::cuda
