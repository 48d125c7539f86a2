find_package(Threads REQUIRED)

# How all of the library is compiled. Tokens are the same everywhere only if nothing is fused or
# reordered, whatever flags the enclosing project sets.
add_library(nextok_options INTERFACE)
target_include_directories(nextok_options INTERFACE ${PROJECT_SOURCE_DIR}/include .)
target_compile_definitions(nextok_options INTERFACE _GNU_SOURCE NEXTOK_BUILDING
                           $<$<BOOL:${NEXTOK_HAS_CUDA}>:NT_HAS_CUDA>)
target_compile_options(nextok_options INTERFACE
  "$<$<COMPILE_LANGUAGE:C>:-fno-fast-math;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
  "$<$<COMPILE_LANGUAGE:C>:-fvisibility=hidden;-fno-strict-aliasing>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xcompiler=-fvisibility=hidden,-fno-exceptions>")

add_library(nextok_objects OBJECT
  api/append.c api/backends.c api/bind.c api/call.c api/check.c api/explain.c api/failures.c
  api/growth.c api/history.c api/host_data.c api/ops.c api/params.c api/records.c api/requests.c
  api/sampler.c api/shard.c api/shard_call.c
  api/step.c api/storage.c api/train.c api/head.c api/head_call.c
  backends/host/cpus.c backends/host/platform.c backends/host/pool.c backends/host/rows.c
  base/error.c spec/order.c spec/rules.c state/automaton.c)
target_link_libraries(nextok_objects PRIVATE nextok_options)
set(objects $<TARGET_OBJECTS:nextok_objects>)
set(libraries Threads::Threads m ${CMAKE_DL_LIBS})

# nextok_add_backend(TARGET FOLDER SOURCES...) compiles the sources under that back end's config.h.
macro(nextok_add_backend target folder)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE nextok_options)
  target_compile_definitions(${target} PRIVATE NT_CONFIG="backends/${folder}/config.h")
  list(APPEND objects $<TARGET_OBJECTS:${target}>)
endmacro()

set(reference_sources cuts.c explain.c reference.c select.c tally.c)
list(TRANSFORM reference_sources PREPEND backends/reference/)
nextok_add_backend(nextok_reference reference ${reference_sources})

# Compiles the CPU kernels for one ISA, with the flags that follow its name.
macro(nextok_add_isa isa)
  string(TOUPPER ${isa} upper)
  nextok_add_backend(nextok_${isa} cpu backends/cpu/kernel_tmpl.c backends/cpu/ops_tmpl.c
                     backends/cpu/train_tmpl.c backends/cpu/head/head_tmpl.c
                     backends/cpu/head/prepare_tmpl.c)
  # A head's scan may take more flags: the ISA's dot product of bytes, which not every CPU has.
  nextok_add_backend(nextok_${isa}_scan cpu backends/cpu/head/scan_tmpl.c)
  foreach(target nextok_${isa} nextok_${isa}_scan)
    target_compile_definitions(${target} PRIVATE NT_ISA_${upper})
    target_compile_options(${target} PRIVATE ${ARGN})
  endforeach()
endmacro()

nextok_add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  nextok_add_isa(avx2 ${avx2} -mtune=skylake)
  nextok_add_isa(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_options(nextok_avx512_scan PRIVATE -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  nextok_add_isa(neon)
  target_compile_options(nextok_neon_scan PRIVATE -march=armv8.2-a+dotprod)
endif()

if(NEXTOK_HAS_CUDA)
  set(cuda_sources device.c launch.c platform.c presence.c staging.c slots.cu transfer.cu ops/launch.cu
      train/launch.cu head/dense.cu head/launch.c head/prepare.cu head/scan.cu head/search.cu)
  list(TRANSFORM cuda_sources PREPEND backends/cuda/)
  add_library(nextok_cuda OBJECT ${cuda_sources})
  target_link_libraries(nextok_cuda PRIVATE nextok_options CUDA::toolkit)
  list(APPEND objects $<TARGET_OBJECTS:nextok_cuda>)
  nextok_add_backend(nextok_cuda_rows cuda backends/cuda/step.cu backends/cuda/shard.cu
                     backends/cuda/short/kernel.cu)
  list(APPEND libraries CUDA::cudart_static stdc++)
endif()

add_library(nextok_static STATIC ${objects})
add_library(nextok_shared SHARED ${objects})
foreach(kind static shared)
  set_target_properties(nextok_${kind} PROPERTIES OUTPUT_NAME nextok EXPORT_NAME ${kind} LINKER_LANGUAGE C)
  target_include_directories(nextok_${kind} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(nextok_${kind} PRIVATE ${libraries})
  add_library(nextok::${kind} ALIAS nextok_${kind})
endforeach()
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(nextok_shared PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
target_link_options(nextok_shared PRIVATE "LINKER:--version-script=${exports}")
# The pool's threads outlive any one caller, so the code must never be unloaded.
target_link_options(nextok_shared PRIVATE LINKER:-z,nodelete)
