# Compiles and links the C code with the sanitizers that NEXTOK_SANITIZE lists. The first report
# ends the program, so that a test cannot pass over it.
if(NEXTOK_SANITIZE)
  set(sanitizer_flags -fsanitize=${NEXTOK_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:${sanitizer_flags}>")
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-DNT_SANITIZED>")
  add_link_options(-fsanitize=${NEXTOK_SANITIZE})
endif()
