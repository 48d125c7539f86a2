# Each test runs on every back end that the machine has. NEXTOK_REQUIRE_GPU=1 in the environment
# makes a missing CUDA back end a failure. When cross-compiling, set CMAKE_CROSSCOMPILING_EMULATOR.
find_package(Threads REQUIRED)

add_library(test_support STATIC
  support/arrays.c support/call.c support/harness.c support/workload.c)
target_include_directories(test_support PUBLIC support)
target_compile_definitions(test_support PUBLIC _DEFAULT_SOURCE)
# The golden vectors need the same inputs on every machine.
target_compile_options(test_support PUBLIC -ffp-contract=off)
target_link_libraries(test_support PUBLIC nextok::static Threads::Threads m)
if(NEXTOK_HAS_CUDA)
  target_compile_definitions(test_support PUBLIC NEXTOK_HAS_CUDA)
  target_link_libraries(test_support PUBLIC CUDA::cudart_static)
endif()

function(add_c_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;ARGUMENTS")
  add_executable(test_${name} ${test_SOURCES})
  target_link_libraries(test_${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND test_${name} ${test_ARGUMENTS})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

if(CMAKE_CROSSCOMPILING)
  set(parity_arguments --rows 1500 --max-vocab 5000 --max-batch 33)
endif()
add_c_test(parity
  SOURCES parity/compare.c parity/drafts.c parity/inputs.c parity/main.c parity/slots.c
  ARGUMENTS ${parity_arguments})
