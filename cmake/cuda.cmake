# Enables CUDA as NEXTOK_CUDA asks, and sets NEXTOK_HAS_CUDA.
set(NEXTOK_HAS_CUDA OFF)
if(NEXTOK_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER AND NOT CMAKE_CROSSCOMPILING)
    set(NEXTOK_HAS_CUDA ON)
  endif()
elseif(NEXTOK_CUDA)
  set(NEXTOK_HAS_CUDA ON)
endif()

if(NEXTOK_HAS_CUDA)
  # sm_80 code also runs on 8.6 and 8.9, and the driver compiles the PTX for anything after 9.0.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  # Linked explicitly and statically, so that the library loads where there is no driver.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.0 REQUIRED)
  # --threads compiles the architectures side by side.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;-Xcompiler=-Wall,-Wextra>")
  if(NEXTOK_WERROR)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
  endif()
endif()
message(STATUS "nextok CUDA back end: ${NEXTOK_HAS_CUDA}")
