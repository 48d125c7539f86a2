/* llama.cpp's sampler interface cannot return an error, so the adapter reports through its log. */
#ifndef NEXTOK_LLAMA_LOG_H
#define NEXTOK_LLAMA_LOG_H

#include <llama.h>
#include <stdarg.h>
#include <stdio.h>

/* Always returns false. */
__attribute__((format(printf, 2, 3))) static inline bool report(enum ggml_log_level level,
                                                                const char *format, ...) {
    char message[512];
    char line[sizeof message + sizeof "nextok: \n"];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    (void)snprintf(line, sizeof line, "nextok: %s\n", message);

    ggml_log_callback write_line = NULL;
    void *user_data = NULL;
    llama_log_get(&write_line, &user_data);
    write_line(level, line, user_data);
    return false;
}

#define REFUSE(...) report(GGML_LOG_LEVEL_ERROR, __VA_ARGS__)

#endif
