/* What a GPU says of itself, through the runtime and through the driver. CUDA_MAJOR is the runtime's release. */
#include "cuda.h"

#include <dlfcn.h>

enum { MULTIPROCESSORS = 108, WARP = 32, BLOCK_THREADS = 1024, REGISTERS = 65536, SHARED_BYTES = 48 << 10 };

static __thread int device;
static int gpus[MOST_GPUS], device_count = -1, has_context[MOST_GPUS];

void *new_handle(void) { return calloc(1, 64); }

static int capability(void) { return setting("STAND_IN_CAPABILITY"); }

static int opt_in_shared_bytes(void) {
    switch (capability()) {
        case 60: case 61: return 48 << 10;
        case 70: return 96 << 10;
        case 75: return 64 << 10;
        case 80: return 163 << 10;
        case 90: case 100: return 227 << 10;
        default: return 99 << 10;
    }
}

static int resident_threads(void) {
    return capability() == 75 ? 1024 : capability() == 86 || capability() == 89 || capability() == 120 ? 1536 : 2048;
}

/* As with a real driver, CUDA_VISIBLE_DEVICES is read once. */
int cudaGetDeviceCount(int *count) {
    if (device_count < 0) device_count = visible_gpus(gpus);
    *count = device_count;
    return device_count ? SUCCESS : NO_DEVICE;
}

int gpu_of(int number) {
    int count;
    cudaGetDeviceCount(&count);
    return number >= 0 && number < count ? gpus[number] : -1;
}

int current_device(void) { return device; }

int current_gpu(void) {
    int gpu = gpu_of(device) < 0 ? 0 : gpu_of(device);
    if (!__sync_lock_test_and_set(&has_context[device], 1)) charge(gpu, setting("STAND_IN_CONTEXT_BYTES"));
    return gpu;
}

int cudaGetDevice(int *number) {
    *number = device;
    return SUCCESS;
}

int cudaSetDevice(int number) {
    if (gpu_of(number) < 0) return INVALID_DEVICE;
    device = number;
    current_gpu();
    return SUCCESS;
}

int cudaRuntimeGetVersion(int *version) {
    *version = CUDA_MAJOR < 13 ? 12090 : 13000;
    return SUCCESS;
}
ALSO_NAMED(cudaDriverGetVersion, cudaRuntimeGetVersion);

#if CUDA_MAJOR < 13
#define UNTIL_13(field) int field;
#else
#define UNTIL_13(field)
#endif

/* The layout of cudaDeviceProp. */
typedef struct {
    char name[256];
    unsigned char uuid[16], windows_ids[12];
    size_t total_bytes, shared_bytes;
    int block_registers, warp;
    size_t pitch;
    int block_threads, block_sides[3], grid_sides[3];
    UNTIL_13(clock)
    size_t constant_bytes;
    int major, minor;
    size_t texture_alignments[2];
    UNTIL_13(overlaps)
    int multiprocessors;
    UNTIL_13(times_out)
    int is_integrated, maps_host_memory;
    UNTIL_13(compute_mode)
    UNTIL_13(linear_texture)
    int texture_limits[39];
    size_t surface_alignment;
    int has_concurrent_kernels, has_ecc, pci_bus, pci_rest[2], is_tcc, copy_engines, has_unified_addresses;
    UNTIL_13(memory_clock)
    int bus_width, l2_bytes, persisting_l2_bytes, resident_threads, has_priorities, l1_modes[2];
    size_t resident_shared_bytes;
    int resident_registers, has_managed_memory, board[3];
    UNTIL_13(double_ratio)
    int paging_modes[4], has_cooperative_launch;
    UNTIL_13(has_launch_across_devices)
    size_t opt_in_shared_bytes;
    int host_paging[2], resident_blocks, rest[70];
} Properties;

int cudaGetDeviceProperties(Properties *properties, int number) {
    int gpu = gpu_of(number);
    if (gpu < 0) return INVALID_DEVICE;
    *properties = (Properties){
        .uuid = {[14] = gpu >> 8, [15] = gpu & 255},
        .total_bytes = setting("STAND_IN_TOTAL_BYTES"),
        .major = capability() / 10,
        .minor = capability() % 10,
        .multiprocessors = MULTIPROCESSORS,
        .warp = WARP,
        .block_threads = BLOCK_THREADS,
        .block_sides = {BLOCK_THREADS, BLOCK_THREADS, 64},
        .grid_sides = {INT32_MAX, 65535, 65535},
        .block_registers = REGISTERS,
        .resident_registers = REGISTERS,
        .resident_threads = resident_threads(),
        .resident_blocks = 32,
        .shared_bytes = SHARED_BYTES,
        .opt_in_shared_bytes = opt_in_shared_bytes(),
        .resident_shared_bytes = opt_in_shared_bytes() + 1024,
        .l2_bytes = 40 << 20,
        .bus_width = 5120,
        .pci_bus = gpu,
        .has_unified_addresses = 1,
        .has_managed_memory = 1,
        .has_priorities = 1,
        .has_cooperative_launch = 1,
    };
    snprintf(properties->name, sizeof properties->name, "%s", gpu_name());
    return SUCCESS;
}
ALSO_NAMED(cudaGetDeviceProperties_v2, cudaGetDeviceProperties);

/* The cases are cudaDeviceAttr's numbers. The others are features, which the card has, but for a multi-node fabric. */
static int attribute_value(int attribute) {
    switch (attribute) {
        case 1: case 2: case 3: return BLOCK_THREADS;
        case 4: return 64;
        case 5: return INT32_MAX;
        case 6: case 7: return 65535;
        case 8: return SHARED_BYTES;
        case 10: return WARP;
        case 12: case 82: return REGISTERS;
        case 13: case 36: return 1500000;
        case 16: return MULTIPROCESSORS;
        case 18: case 20: case 128: case 132: return 0;
        case 37: return 5120;
        case 38: return 40 << 20;
        case 39: return resident_threads();
        case 75: return capability() / 10;
        case 76: return capability() % 10;
        case 81: return opt_in_shared_bytes() + 1024;
        case 97: return opt_in_shared_bytes();
        case 106: return 32;
        default: return 1;
    }
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    *value = attribute_value(attribute);
    return SUCCESS;
}

int cudaDeviceGetPCIBusId(char *text, int size, int number) {
    snprintf(text, size, "0000:%02x:00.0", gpu_of(number));
    return SUCCESS;
}

/* The start of cudaFuncAttributes. */
typedef struct {
    size_t static_bytes[3];
    int block_threads, registers, ptx_version, binary_version, cache_mode, dynamic_shared_bytes;
} Kernel;

int cudaFuncGetAttributes(Kernel *kernel) {
    /* CUB refuses a version that PyTorch was not built for, and those cards run their elders' code. */
    int version = capability() == 89 ? 86 : capability() == 61 ? 60 : capability();
    *kernel = (Kernel){{0}, BLOCK_THREADS, 32, version, version, 0, SHARED_BYTES};
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count) {
    *count = 2;
    return SUCCESS;
}
ALSO_NAMED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor);

int cudaDeviceCanAccessPeer(int *can) {
    *can = 1;
    return SUCCESS;
}

const char *cudaGetErrorString(int error) {
    switch (error) {
        case OUT_OF_MEMORY: return "out of memory";
        case NO_DEVICE: return "no CUDA-capable device is detected";
        case INVALID_DEVICE: return "invalid device ordinal";
        default: return "an error on the stand-in GPU";
    }
}
ALSO_NAMED(cudaGetErrorName, cudaGetErrorString);

/* The driver. */
ALSO_NAMED(cuDriverGetVersion, cudaRuntimeGetVersion);
ALSO_NAMED(cuDeviceGetCount, cudaGetDeviceCount);
ALSO_NAMED(cuDeviceGetAttribute, cudaDeviceGetAttribute);
ALSO_NAMED(cuCtxGetDevice, cudaGetDevice);
ALSO_NAMED(cuOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessor);
ALSO_NAMED(cuOccupancyMaxActiveClusters, cudaOccupancyMaxActiveBlocksPerMultiprocessor);
CREATES(cuDevicePrimaryCtxRetain)
CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
CREATES(cuModuleLoadDataEx)
CREATES(cuModuleGetFunction)

int cuDeviceGet(int *handle, int number) {
    *handle = number;
    return SUCCESS;
}

int cuCtxGetCurrent(void **context) {
    *context = &has_context[device];
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int number, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = has_context[number];
    return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MOST_THREADS = 0, REGISTERS_USED = 4 };
    *value = attribute == MOST_THREADS ? BLOCK_THREADS : attribute == REGISTERS_USED ? 32 : 0;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = cudaGetErrorString(error);
    return SUCCESS;
}
ALSO_NAMED(cuGetErrorName, cuGetErrorString);

/* A library with a runtime of its own linked in asks for the driver's private tables. It gets an error, not a crash. */
int cuGetExportTable(void) { return INVALID_VALUE; }

int cuGetProcAddress(const char *name, void **function) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
    return SUCCESS;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *is_missing) {
    cuGetProcAddress(name, function);
    if (is_missing) *is_missing = !*function;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *is_missing) {
    return cudaGetDriverEntryPoint(name, function, flags, is_missing);
}
ALSO_NAMED(cuGetProcAddress_v2, cudaGetDriverEntryPointByVersion);
