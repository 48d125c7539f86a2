add_executable(example_sample sample.c)
target_link_libraries(example_sample PRIVATE nextok::static)
add_test(NAME example_sample COMMAND example_sample)
