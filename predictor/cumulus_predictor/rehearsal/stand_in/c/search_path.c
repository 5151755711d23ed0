/* Shell scripts often set PYTHONPATH afresh, which would lose the stand-in. This is preloaded, and puts it back. */
#include "machine.h"

__attribute__((constructor)) static void keep_startup_folder(void) {
    const char *folder = getenv("STAND_IN_STARTUP"), *path = getenv("PYTHONPATH") ?: "";
    char *joined;
    if (folder && !strstr(path, folder) && asprintf(&joined, "%s%s%s", folder, *path ? ":" : "", path) >= 0)
        setenv("PYTHONPATH", joined, 1);
}
