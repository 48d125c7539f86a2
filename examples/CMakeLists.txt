add_executable(example_sample sample.c)
target_link_libraries(example_sample PRIVATE nextok::static)
add_test(NAME example_sample COMMAND example_sample)

# `make test-mpirun` builds and runs this one.
if(NOT CMAKE_CROSSCOMPILING)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_FOUND)
  add_executable(example_shards_mpi EXCLUDE_FROM_ALL shards_mpi.c)
  target_link_libraries(example_shards_mpi PRIVATE nextok::static MPI::MPI_C)
endif()
