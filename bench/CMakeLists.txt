find_package(Threads REQUIRED)

add_library(bench_workload OBJECT workload.c check.c)
target_include_directories(bench_workload PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(bench_workload PUBLIC m)

add_executable(nextok-bench main.c stage.c cpu.c)
target_link_libraries(nextok-bench PRIVATE bench_workload nextok::static Threads::Threads)
if(NEXTOK_HAS_CUDA)
  target_sources(nextok-bench PRIVATE gpu.cu)
  target_compile_definitions(nextok-bench PRIVATE BENCH_HAS_GPU)
  target_link_libraries(nextok-bench PRIVATE CUDA::cudart_static)
endif()

# The rivals are driven from Python, which loads their inputs from this library.
add_library(workload SHARED $<TARGET_OBJECTS:bench_workload>)
target_include_directories(workload PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(workload PRIVATE m)
add_custom_target(bench-programs DEPENDS nextok-bench workload)

find_path(LLAMA_INCLUDE_DIR llama.h)
find_library(LLAMA_LIBRARY llama)
if(LLAMA_INCLUDE_DIR AND LLAMA_LIBRARY)
  add_library(llama_rival MODULE llama_rival.c)
  target_include_directories(llama_rival SYSTEM PRIVATE ${LLAMA_INCLUDE_DIR})
  target_link_libraries(llama_rival PRIVATE workload ${LLAMA_LIBRARY})
  add_dependencies(bench-programs llama_rival)
endif()
