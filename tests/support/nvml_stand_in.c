/* Stands in for libnvidia-ml.so.1, under the real pynvml. Every call reads the file that NVML_STAND_IN names:
 *
 *   gpu UUID TOTAL_BYTES RESERVED_BYTES NAME
 *   process GPU PID SHOWN_PID BYTES IS_SIZE_SHOWN   counts while PID lives; a later line for a PID replaces an earlier
 *   lost GPU
 *   denied GPU                                      may not be opened, as outside a cgroup
 *   memory_error GPU CODE                           the answer to a question about its memory
 *   compute_mode GPU MODE
 *   mig GPU
 *   bus GPU NUMBER                                  by default its index
 *
 * With MINIMAL defined, it lacks the functions that Cumulus can do without.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
enum { DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, MOST = 64 };
typedef unsigned long long bytes;
typedef struct { unsigned version; bytes total, reserved, free, used; } Memory;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char legacy_id[16]; unsigned domain, bus, device; } Pci;
typedef struct {
    char uuid[80], name[96];
    bytes total, reserved, used;
    unsigned is_lost, is_denied, is_mig, memory_error, compute_mode, bus, process_count;
    Process processes[MOST];
} Gpu;

/* For tests to read: the calls of nvmlInit so far, and those not yet matched by a shutdown. */
int initialisations, holders;

static int is_alive(unsigned pid) {
    char path[32], state = 'Z';
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int found = fscanf(file, "%*d (%*[^)]) %c", &state);
    fclose(file);
    return found == 1 && state != 'Z';
}

/* Fills `gpu` with the one at `wanted`. Returns how many there are, or -1 for no driver. */
static int load(unsigned wanted, Gpu *gpu) {
    FILE *file = getenv("NVML_STAND_IN") ? fopen(getenv("NVML_STAND_IN"), "r") : NULL;
    if (!file) return -1;
    char line[256];
    unsigned count = 0, index, value, pid, shown_pid, is_shown, pids[MOST];
    bytes size, sizes[MOST];
    memset(gpu, 0, sizeof *gpu);
    gpu->bus = wanted;
    while (fgets(line, sizeof line, file)) {
        if (!strncmp(line, "gpu ", 4) && count++ == wanted) {
            sscanf(line, "gpu %79s %llu %llu %95[^\n]", gpu->uuid, &gpu->total, &gpu->reserved, gpu->name);
        } else if (sscanf(line, "lost %u", &index) == 1 && index == wanted) {
            gpu->is_lost = 1;
        } else if (sscanf(line, "denied %u", &index) == 1 && index == wanted) {
            gpu->is_denied = 1;
        } else if (sscanf(line, "mig %u", &index) == 1 && index == wanted) {
            gpu->is_mig = 1;
        } else if (sscanf(line, "memory_error %u %u", &index, &value) == 2 && index == wanted) {
            gpu->memory_error = value;
        } else if (sscanf(line, "compute_mode %u %u", &index, &value) == 2 && index == wanted) {
            gpu->compute_mode = value;
        } else if (sscanf(line, "bus %u %u", &index, &value) == 2 && index == wanted) {
            gpu->bus = value;
        } else if (sscanf(line, "process %u %u %u %llu %u", &index, &pid, &shown_pid, &size, &is_shown) == 5) {
            if (index != wanted || !is_alive(pid)) continue;
            unsigned slot = 0;
            while (slot < gpu->process_count && pids[slot] != pid) slot++;
            if (slot == MOST) continue;
            if (slot == gpu->process_count) gpu->process_count++;
            pids[slot] = pid, sizes[slot] = size;
            gpu->processes[slot] = (Process){shown_pid, is_shown ? size : (bytes)-1, 0, 0};
        }
    }
    fclose(file);
    for (unsigned slot = 0; slot < gpu->process_count; slot++) gpu->used += sizes[slot];
    return count;
}

/* A handle is a GPU's index plus one. */
#define READ(handle) \
    Gpu gpu; \
    if (load((size_t)(handle) - 1, &gpu) < 0) return DRIVER_NOT_LOADED; \
    if (gpu.is_denied) return NO_PERMISSION; \
    if (gpu.is_lost) return GPU_IS_LOST

int nvmlInitWithFlags(unsigned flags) {
    Gpu gpu;
    if (load(0, &gpu) < 0) return DRIVER_NOT_LOADED;
    initialisations++, holders++;
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    Gpu gpu;
    if (!holders) return UNINITIALIZED;
    return (int)(*count = load(0, &gpu)) < 0 ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlShutdown(void) { holders -= holders > 0; return SUCCESS; }
const char *nvmlErrorString(int error) { return "Error of the stand-in"; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) { READ(*handle = index + 1); return SUCCESS; }
int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) { READ(handle); strncpy(text, gpu.uuid, size); return SUCCESS; }
int nvmlDeviceGetName(void *handle, char *text, unsigned size) { READ(handle); strncpy(text, gpu.name, size); return SUCCESS; }

int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory *memory) {
    READ(handle);
    if (gpu.memory_error) return gpu.memory_error;
    *memory = (Memory){memory->version, gpu.total, gpu.reserved, gpu.total - gpu.reserved - gpu.used, gpu.used};
    return SUCCESS;
}

#ifndef MINIMAL
int nvmlDeviceGetComputeMode(void *handle, unsigned *mode) { READ(handle); *mode = gpu.compute_mode; return SUCCESS; }
int nvmlDeviceGetPciInfo_v3(void *handle, Pci *pci) { READ(handle); *pci = (Pci){"", 0, gpu.bus, 0}; return SUCCESS; }

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    READ(handle);
    *current = *pending = gpu.is_mig;
    return gpu.is_mig ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *processes) {
    READ(handle);
    unsigned room = *count;
    *count = gpu.process_count;
    if (room < gpu.process_count) return INSUFFICIENT_SIZE;
    if (processes) memcpy(processes, gpu.processes, gpu.process_count * sizeof *processes);
    return SUCCESS;
}
#endif
