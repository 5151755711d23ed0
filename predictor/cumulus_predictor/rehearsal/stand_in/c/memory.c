/* Device memory is host address space, which costs nothing until it is written. */
#include "cuda.h"

#include <pthread.h>
#include <sys/mman.h>

enum { MOST_BLOCKS = 1 << 18, PAGE_BYTES = 2 << 20, RARELY_COPIED_BYTES = 16 << 10 };
typedef enum { UNREGISTERED, HOST, DEVICE, MANAGED, ADDRESSES } Kind;
typedef struct {
    char *start;
    size_t size;
    Kind kind;
    int device, gpu;
} Block;

static Block blocks[MOST_BLOCKS];
static int block_count;
static size_t device_bytes, peak_device_bytes, managed_bytes;
static uint64_t refused_at = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Read by the probe. */
size_t stand_in_peak_managed_bytes;
int stand_in_overflowed;

void charge(int gpu, long size) { __sync_fetch_and_add(&this_holder()->bytes[gpu], size); }

size_t stand_in_others_bytes(int device) {
    pthread_mutex_lock(&lock);
    size_t all = used_bytes(gpu_of(device)), ours = this_holder()->bytes[gpu_of(device)];
    pthread_mutex_unlock(&lock);
    return all > ours ? all - ours : 0;
}

int is_copied(size_t size) { return size <= RARELY_COPIED_BYTES || setting("STAND_IN_COMPUTES"); }

/* A full card refuses, so that PyTorch gives its cache back and asks again. A rehearsal then lets it have the memory. */
static int has_room(int gpu, size_t size) {
    size_t capacity = setting("STAND_IN_CAPACITY_BYTES");
    if (!capacity || stand_in_overflowed || used_bytes(gpu) + size <= capacity) return 1;
    stand_in_overflowed = setting("STAND_IN_OVERFLOWS") && refused_at == kernels_queued();
    refused_at = kernels_queued();
    return stand_in_overflowed;
}

static void count(const Block *block, long sign) {
    if (block->kind == DEVICE) charge(block->gpu, sign * block->size), device_bytes += sign * block->size;
    if (block->kind == MANAGED) managed_bytes += sign * block->size;
    if (device_bytes > peak_device_bytes) peak_device_bytes = device_bytes;
    if (managed_bytes > stand_in_peak_managed_bytes) stand_in_peak_managed_bytes = managed_bytes;
}

static int allocate(void **start, size_t size, Kind kind) {
    Block block = {MAP_FAILED, size, kind, current_device(), current_gpu()};
    pthread_mutex_lock(&lock);
    if (block_count < MOST_BLOCKS && (kind != DEVICE || has_room(block.gpu, size)))
        block.start = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (block.start != MAP_FAILED) {
        madvise(block.start, size, MADV_NOHUGEPAGE);
        blocks[block_count++] = block;
        count(&block, 1);
        *start = block.start;
    }
    pthread_mutex_unlock(&lock);
    return block.start == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}

static Block *block_at(const void *address) {
    for (Block *block = blocks + block_count; block-- > blocks;)
        if ((char *)address >= block->start && (char *)address <= block->start + block->size) return block;
    return NULL;
}

int cudaFree(void *start) {
    current_gpu();
    pthread_mutex_lock(&lock);
    Block *block = block_at(start);
    if (block) {
        munmap(block->start, block->size + 1);
        count(block, -1);
        *block = blocks[--block_count];
    }
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int cudaMalloc(void **start, size_t size) {
    int status = allocate(start, size, DEVICE);
    if (status == SUCCESS) refused_at = -1;
    return status;
}

int cudaMallocManaged(void **start, size_t size) { return allocate(start, size, MANAGED); }
int cudaHostAlloc(void **start, size_t size) { return allocate(start, size, HOST); }
ALSO_NAMED(cudaMallocHost, cudaHostAlloc);
ALSO_NAMED(cudaFreeHost, cudaFree);

/* The cudaMallocAsync backend, whose pool here keeps nothing back. */
ALSO_NAMED(cudaMallocAsync, cudaMalloc);
ALSO_NAMED(cudaFreeAsync, cudaFree);
CREATES(cudaDeviceGetDefaultMemPool)

int cudaMemPoolGetAttribute(void *pool, int attribute, size_t *value) {
    enum { RESERVED_HIGH = 6, USED_HIGH = 8 };
    *value = attribute == RESERVED_HIGH || attribute == USED_HIGH ? peak_device_bytes : device_bytes;
    return SUCCESS;
}

/* Expandable segments reserve addresses, and pay for each page that they map there. */
int cuMemAddressReserve(void **start, size_t size) { return allocate(start, size, ADDRESSES); }
ALSO_NAMED(cuMemAddressFree, cudaFree);
ALSO_NAMED(cuMemRelease, cudaFree);

/* One request is many pages, so getting one does not show that the cache was enough. */
int cuMemCreate(void **page, size_t size) { return allocate(page, size, DEVICE); }

int cuMemUnmap(void *start, size_t size) { return madvise(start, size, MADV_DONTNEED) ? INVALID_VALUE : SUCCESS; }

int cuMemGetAllocationGranularity(size_t *size) {
    *size = PAGE_BYTES;
    return SUCCESS;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
    size_t used = used_bytes(current_gpu());
    *total = setting("STAND_IN_TOTAL_BYTES");
    *free = used < *total ? *total - used : 0;
    return SUCCESS;
}

typedef struct {
    int kind, device;
    const void *on_device, *on_host;
} Pointer;

int cudaPointerGetAttributes(Pointer *found, const void *address) {
    pthread_mutex_lock(&lock);
    Block *block = block_at(address);
    Kind kind = !block ? UNREGISTERED : block->kind == ADDRESSES ? DEVICE : block->kind;
    *found = (Pointer){kind, block ? block->device : 0, block ? address : NULL, kind == DEVICE ? NULL : address};
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

/* Triton asks where a tensor lies on the device. */
int cuPointerGetAttribute(void **found, int attribute, void *address) {
    *found = address;
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **found, void *address) {
    enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3 };
    for (unsigned index = 0; index < count; index++) {
        if (attributes[index] == MEMORY_TYPE) *(int *)found[index] = DEVICE;
        if (attributes[index] == DEVICE_POINTER) *(void **)found[index] = address;
    }
    return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t size) {
    if (is_copied(size)) memmove(to, from, size);
    return stand_in_launch();
}
ALSO_NAMED(cudaMemcpyAsync, cudaMemcpy);

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size) {
    return cudaMemcpy(to, from, size);
}

int cudaMemset(void *to, int value, size_t size) {
    if (is_copied(size)) memset(to, value, size);
    return stand_in_launch();
}
ALSO_NAMED(cudaMemsetAsync, cudaMemset);
