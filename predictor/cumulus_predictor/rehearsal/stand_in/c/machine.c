#include "machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

long setting(const char *name) {
    const char *text = getenv(name);
    return text ? atol(text) : 0;
}

const char *gpu_name(void) { return getenv("STAND_IN_NAME") ?: "stand-in"; }

static int listed_gpus(const char *list, int *gpus) {
    int count = 0;
    for (char *end; count < MOST_GPUS; list = end + 1) {
        int is_uuid = !strncmp(list, UUID_PREFIX, strlen(UUID_PREFIX));
        const char *number = is_uuid ? list + strlen(UUID_PREFIX) : list;
        long gpu = strtol(number, &end, is_uuid ? 16 : 10);
        if (end == number || gpu < 0 || gpu >= MOST_GPUS) break;
        gpus[count++] = gpu;
        if (*end != ',') break;
    }
    return count;
}

/* A command that names GPU 5, or starts eight ranks, was written for a machine that has that many. */
int gpu_count(void) {
    int gpus[MOST_GPUS];
    long count = setting("STAND_IN_GPUS"), ranks = setting("LOCAL_WORLD_SIZE");
    if (ranks > count) count = ranks;
    for (int index = listed_gpus(getenv("CUDA_VISIBLE_DEVICES") ?: "", gpus); index--;)
        if (gpus[index] >= count) count = gpus[index] + 1;
    return count < MOST_GPUS ? count : MOST_GPUS;
}

int visible_gpus(int *gpus) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (list) return listed_gpus(list, gpus);
    int count = gpu_count();
    for (int index = 0; index < count; index++) gpus[index] = index;
    return count;
}

Holder *holders(void) {
    static Holder *all;
    if (!all) {
        size_t size = MOST_PROCESSES * sizeof *all;
        char path[4096];
        snprintf(path, sizeof path, "%s/holders", getenv("STAND_IN_FOLDER"));
        int file = open(path, O_RDWR | O_CREAT, 0600);
        int is_shared = file >= 0 && !ftruncate(file, size);
        all = mmap(NULL, size, PROT_READ | PROT_WRITE, is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, file, 0);
        if (file >= 0) close(file);
    }
    return all;
}

int is_alive(const Holder *holder) {
    if (!holder->pid) return 0;
    char path[32], state = 'Z';
    snprintf(path, sizeof path, "/proc/%d/stat", holder->pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int found = fscanf(file, "%*d (%*[^)]) %c", &state);
    fclose(file);
    return found == 1 && state != 'Z';
}

Holder *this_holder(void) {
    static Holder *ours, unlisted;
    if (ours && ours->pid == getpid()) return ours;
    for (Holder *holder = holders(); holder < holders() + MOST_PROCESSES; holder++) {
        int pid = holder->pid;
        if (!is_alive(holder) && __sync_bool_compare_and_swap(&holder->pid, pid, getpid())) {
            memset(holder->bytes, 0, sizeof holder->bytes);
            return ours = holder;
        }
    }
    unlisted.pid = getpid();
    return ours = &unlisted;
}

size_t used_bytes(int gpu) {
    size_t total = 0;
    for (Holder *holder = holders(); holder < holders() + MOST_PROCESSES && holder->pid; holder++)
        if (holder->bytes[gpu] && (holder->pid == getpid() || is_alive(holder))) total += holder->bytes[gpu];
    return total;
}
