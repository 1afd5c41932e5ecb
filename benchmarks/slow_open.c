/* Preloaded, this makes each open of an .mp4 file take 10 ms, for DALI and for us alike. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

static void linger(const char *path) {
    size_t length = strlen(path);
    if (length > 4 && !strcmp(path + length - 4, ".mp4")) usleep(10000);
}

#define SLOW(name)                                                                 \
    int name(const char *path, int flags, ...) {                                   \
        va_list rest;                                                              \
        va_start(rest, flags);                                                     \
        int mode = va_arg(rest, int);                                              \
        va_end(rest);                                                              \
        linger(path);                                                              \
        return ((int (*)(const char *, int, ...))dlsym(RTLD_NEXT, #name))(path, flags, mode); \
    }

SLOW(open)
SLOW(open64)
