# engine.c is compiled twice: with nextok.h, and with a copy whose option structs end early, as an
# earlier release's would. Both link with today's shared library, and must print the same.
set(header ${PROJECT_SOURCE_DIR}/include/nextok.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} older)
string(REGEX REPLACE "/\\*([^*]|\\*+[^*/])*\\*+/" "" older "${older}")

# Drops the fields of nextok_<name> after `last_field`, and the lines that give them defaults.
function(end_struct name last_field)
  if(NOT older MATCHES "(struct nextok_${name} {[^}]* ${last_field};)([^}]+;)")
    message(FATAL_ERROR "nextok_${name} has no field after ${last_field}")
  endif()
  set(dropped "${CMAKE_MATCH_2}")
  string(REPLACE "${CMAKE_MATCH_0}" "${CMAKE_MATCH_1}" older "${older}")
  string(REGEX REPLACE "[^;]*[ *]([a-z0-9_]+);" "|\\1" fields "${dropped}")
  string(SUBSTRING "${fields}" 1 -1 fields)
  string(REGEX REPLACE " ${name}\\.(${fields}) = [^;]+;" "" older "${older}")
  set(older "${older}" PARENT_SCOPE)
endfunction()

end_struct(params seed)
end_struct(config max_stop_tokens)
end_struct(request prompt)
end_struct(batch slots)
end_struct(results logprob)
end_struct(drafts tokens)
end_struct(settings top_k)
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
