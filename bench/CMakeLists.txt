find_package(Threads REQUIRED)

add_library(bench_workload OBJECT workload.c)
target_include_directories(bench_workload PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(bench_workload PUBLIC m)

add_executable(nextok-bench main.c stage.c cpu.c)
target_link_libraries(nextok-bench PRIVATE bench_workload nextok::static Threads::Threads)
if(NEXTOK_HAS_CUDA)
  target_sources(nextok-bench PRIVATE gpu.cu)
  target_compile_definitions(nextok-bench PRIVATE BENCH_HAS_GPU)
  target_link_libraries(nextok-bench PRIVATE CUDA::cudart_static)
endif()

# The rivals are driven from Python, which loads their inputs from this module.
add_library(workload MODULE)
target_link_libraries(workload PRIVATE bench_workload)
