# engine.c is compiled twice: with nextok.h, and with a copy whose option structs end early, as an
# earlier release's would. Both link with today's shared library, and must print the same.
set(header ${PROJECT_SOURCE_DIR}/include/nextok.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} older)

function(end_struct struct last_field)
  string(REGEX REPLACE "(struct ${struct} {[^}]* ${last_field};)[^}]+;[^}]*}" "\\1\n}" shorter "${older}")
  if(shorter STREQUAL older)
    message(FATAL_ERROR "${struct} has no field after ${last_field}")
  endif()
  set(older "${shorter}" PARENT_SCOPE)
endfunction()

end_struct(nextok_params seed)
end_struct(nextok_config max_stop_tokens)
end_struct(nextok_request prompt)
end_struct(nextok_batch slots)
end_struct(nextok_results logprob)
end_struct(nextok_drafts tokens)
end_struct(nextok_settings top_k)
file(GENERATE OUTPUT older/nextok.h CONTENT "${older}")

foreach(age older current)
  add_executable(test_${age}_engine engine.c)
  target_link_libraries(test_${age}_engine PRIVATE nextok::shared)
endforeach()
target_include_directories(test_older_engine BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/older)
target_compile_definitions(test_older_engine PRIVATE OLDER_HEADER)
# The linters read the other copy.
set_target_properties(test_older_engine PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_test(NAME older_engine
  COMMAND sh -xec [[older=$("$@" "$OLDER"); current=$("$@" "$CURRENT"); test "$older" = "$current"]]
          sh ${CMAKE_CROSSCOMPILING_EMULATOR})
set_tests_properties(older_engine PROPERTIES ENVIRONMENT
  "OLDER=$<TARGET_FILE:test_older_engine>;CURRENT=$<TARGET_FILE:test_current_engine>")
