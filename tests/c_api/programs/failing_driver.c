/* A libcuda.so.1 in which cuInit succeeds and every other call fails. */
#include <string.h>

static int return_success(void) { return 0; }
static int return_error(void) { return 999; }

int cuGetProcAddress_v2(const char *name, int (**function)(void), int version, long flags, void *status) {
    *function = strcmp(name, "cuInit") ? return_error : return_success;
    return 0;
}
