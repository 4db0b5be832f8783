#include "base/cuda.cuh"

namespace varlen {

std::string describe_cuda_build() {
  std::string text = message(CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, " for");
  for (int architecture : {__CUDA_ARCH_LIST__}) text += message(" sm_", architecture / 10);
  return text;
}

}  // namespace varlen
