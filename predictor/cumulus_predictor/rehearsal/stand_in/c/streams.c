/* When work is done. A block that another stream uses is free only then, so this decides how much the allocator holds.
 *
 * The GPU is taken to be the slower side, as it is in a job whose memory matters: it lags behind the script by as many
 * kernels as CUDA's queue takes, and catches up when the script waits for it.
 */
#include "cuda.h"

enum { QUEUE_LENGTH = 1024, PATIENCE = 50 };
typedef struct {
    uint64_t recorded_at, asked_at;
    int times_asked;
} Event;

static uint64_t queued, done, capture_id;
static int is_capturing;

uint64_t kernels_queued(void) { return queued; }

/* Every function that would start a kernel is another name for this. */
int stand_in_launch(void) {
    __sync_fetch_and_add(&queued, 1);
    return SUCCESS;
}

int cudaDeviceSynchronize(void) {
    done = queued;
    return SUCCESS;
}
ALSO_NAMED(cudaStreamSynchronize, cudaDeviceSynchronize);
ALSO_NAMED(cudaStreamQuery, cudaDeviceSynchronize);

CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)

int cudaEventDestroy(Event *event) {
    free(event);
    return SUCCESS;
}

int cudaEventRecord(Event *event) {
    *event = (Event){queued, queued, 0};
    return SUCCESS;
}
ALSO_NAMED(cudaEventRecordWithFlags, cudaEventRecord);

int cudaEventSynchronize(Event *event) {
    if (event->recorded_at > done) done = event->recorded_at;
    return SUCCESS;
}

int cudaEventQuery(Event *event) {
    /* Whoever keeps asking, and queues nothing meanwhile, is waiting. */
    event->times_asked = event->asked_at == queued ? event->times_asked + 1 : 0;
    event->asked_at = queued;
    int is_done = event->recorded_at <= done || event->recorded_at + QUEUE_LENGTH <= queued;
    return is_done || event->times_asked > PATIENCE ? SUCCESS : NOT_READY;
}

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return SUCCESS;
}
ALSO_NAMED(cudaEventElapsedTime_v2, cudaEventElapsedTime);

CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -3;
    return SUCCESS;
}

int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return SUCCESS;
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    function(data);
    return SUCCESS;
}

/* CUDA graphs. The allocator gives a capture a pool of its own, so it must be told of one. */
CREATES(cudaGraphInstantiate)
CREATES(cudaGraphInstantiateWithFlags)

int cudaStreamBeginCapture(void) {
    is_capturing = 1, capture_id++;
    return SUCCESS;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    is_capturing = 0, *graph = new_handle();
    return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = is_capturing && stream;
    return SUCCESS;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id) {
    if (id) *id = capture_id;
    return cudaStreamIsCapturing(stream, status);
}
ALSO_NAMED(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo);
ALSO_NAMED(cudaStreamGetCaptureInfo_v3, cudaStreamGetCaptureInfo);

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
    *count = 1;
    return SUCCESS;
}
