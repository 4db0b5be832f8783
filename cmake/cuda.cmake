# Adds the CUDA kernels to varlen_parts where nvcc is found.
if(NOT VARLEN_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(VARLEN_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT VARLEN_NVCC)
    if(NOT VARLEN_CUDA STREQUAL "AUTO")
      message(FATAL_ERROR "VARLEN_CUDA=${VARLEN_CUDA}, but nvcc was not found; set CUDA_HOME")
    elseif(EXISTS /dev/nvidiactl)
      message(WARNING "This machine has an NVIDIA GPU but no nvcc, so varlen is being built "
                      "WITHOUT its GPU kernels. Install the CUDA toolkit and build again.")
    endif()
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${VARLEN_NVCC})
endif()

set(CMAKE_CUDA_ARCHITECTURES ${VARLEN_CUDA_ARCHS})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

varlen_add_part(varlen_cuda ${cuda_sources})
target_compile_options(varlen_cuda PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
target_compile_definitions(varlen_options INTERFACE VARLEN_WITH_CUDA)
