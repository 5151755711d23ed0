/* NVIDIA's management library, for the same pretend machine. A handle is a GPU's number plus one. */
#include "machine.h"

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
typedef struct { size_t total, free, used; } Memory;
typedef struct { unsigned version; size_t total, reserved, free, used; } DetailedMemory;
typedef struct { unsigned pid; size_t used; unsigned gpu_instance, compute_instance; } Process;

int nvmlInit(void) { return SUCCESS; }
ALSO_NAMED(nvmlInit_v2, nvmlInit);
ALSO_NAMED(nvmlInitWithFlags, nvmlInit);
ALSO_NAMED(nvmlShutdown, nvmlInit);

int nvmlDeviceGetMigMode(void) { return NOT_SUPPORTED; }
ALSO_NAMED(nvmlDeviceGetNvLinkRemoteDeviceType, nvmlDeviceGetMigMode);
ALSO_NAMED(nvmlDeviceGetNvLinkRemotePciInfo_v2, nvmlDeviceGetMigMode);
ALSO_NAMED(nvmlDeviceGetGpuFabricInfoV, nvmlDeviceGetMigMode);

const char *nvmlErrorString(void) { return "Not answered by the stand-in GPU"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.00"), SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = gpu_count(), SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, size_t *handle) {
    *handle = gpu + 1;
    return gpu < (unsigned)gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *text, size_t *handle) {
    unsigned gpu = -1;
    sscanf(text, UUID_PREFIX "%x", &gpu);
    return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *text, size_t *handle) {
    unsigned gpu = -1;
    sscanf(text, "%*x:%x", &gpu);
    return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
}

int nvmlDeviceGetIndex(size_t handle, unsigned *gpu) { return *gpu = handle - 1, SUCCESS; }
int nvmlDeviceGetName(size_t handle, char *text, unsigned size) { return snprintf(text, size, "%s", gpu_name()), SUCCESS; }

int nvmlDeviceGetUUID(size_t handle, char *text, unsigned size) {
    return snprintf(text, size, UUID_PREFIX "%012zx", handle - 1), SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) {
    *major = setting("STAND_IN_CAPABILITY") / 10, *minor = setting("STAND_IN_CAPABILITY") % 10;
    return SUCCESS;
}

/* The default compute mode, and a card that is idle. */
int nvmlDeviceGetComputeMode(size_t handle, unsigned *value) { return *value = 0, SUCCESS; }
ALSO_NAMED(nvmlDeviceGetPowerUsage, nvmlDeviceGetComputeMode);
int nvmlDeviceGetTemperature(size_t handle, int sensor, unsigned *value) { return *value = 0, SUCCESS; }
int nvmlDeviceGetUtilizationRates(size_t handle, unsigned rates[2]) { return rates[0] = rates[1] = 0, SUCCESS; }

int nvmlDeviceGetMemoryInfo(size_t handle, Memory *memory) {
    size_t total = setting("STAND_IN_TOTAL_BYTES"), used = used_bytes(handle - 1);
    *memory = (Memory){total, used < total ? total - used : 0, used};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(size_t handle, DetailedMemory *detailed) {
    Memory memory;
    nvmlDeviceGetMemoryInfo(handle, &memory);
    *detailed = (DetailedMemory){detailed->version, memory.total, 0, memory.free, memory.used};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = 0;
    for (Holder *holder = holders(); holder < holders() + MOST_PROCESSES; holder++) {
        if (!holder->bytes[handle - 1] || !is_alive(holder)) continue;
        if (*count < room) processes[*count] = (Process){holder->pid, holder->bytes[handle - 1]};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* PyTorch lists the GPU's other processes in an out-of-memory error, with an older layout. It is told of none. */
int nvmlDeviceGetComputeRunningProcesses(size_t handle, unsigned *count) { return *count = 0, SUCCESS; }
