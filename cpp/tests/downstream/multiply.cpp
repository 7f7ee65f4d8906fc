// Multiplies two matrices with flag_gems' kernel, on the device named by the first argument.
#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <flag_gems/flag_gems.h>

#include <exception>
#include <iostream>

int main(int argc, char** argv) try {
  flag_gems::enable();
  const c10::Device device(argc > 1 ? argv[1] : "cpu");
  for (const double value : {2.0, 3.0}) {
    const at::Tensor a = at::full({32, 32}, value, at::TensorOptions(device));
    std::cout << a.mm(a).cpu()[31][31].item<float>() << std::endl;  // NOLINT(performance-avoid-endl)
  }
  flag_gems::report();
  flag_gems::disable();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
