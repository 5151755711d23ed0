/* NCCL. In a rehearsal one rank runs, and each of the others is taken to say just what it says.
 * With STAND_IN_COMPUTES all ranks run, and really exchange their data through a mapped file.
 */
#include "cuda.h"

#include <fcntl.h>
#include <math.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, HALF, FLOAT, DOUBLE, BFLOAT };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };
enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, MOST_RUNNING_RANKS = 8, COPIED_INTEGER_BYTES = 16 << 20 };
static const int widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct { char bytes[128]; } UniqueId;
typedef struct {
    volatile int is_full;
    _Alignas(16) char data[256 << 20];
} Box;
typedef struct {
    volatile long arrivals;
    Box offers[MOST_RUNNING_RANKS], letters[MOST_RUNNING_RANKS][MOST_RUNNING_RANKS];
} Board;
typedef struct {
    int size, rank, gpu;
    long meetings, splits;
    UniqueId id;
    Board *board;
    const void *last_sent;
    size_t last_sent_size;
} Group;

/* Read by the probe. */
int stand_in_groups;

int ncclGetUniqueId(UniqueId *id) {
    unsigned long number;
    if (getrandom(&number, sizeof number, 0) < 0) return SYSTEM_ERROR;
    memset(id, 0, sizeof *id);
    snprintf(id->bytes, sizeof *id, "%lx", number);
    return SUCCESS;
}

static void meet(Group *group) {
    if (!group->board) return;
    long all = ++group->meetings * group->size;
    __sync_fetch_and_add(&group->board->arrivals, 1);
    while (group->board->arrivals < all) usleep(100);
}

static Board *open_board(const UniqueId *id) {
    char path[4096];
    snprintf(path, sizeof path, "%s/nccl-%.127s", getenv("STAND_IN_FOLDER"), id->bytes);
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0) return MAP_FAILED;
    int protection = PROT_READ | PROT_WRITE;
    Board *board = ftruncate(file, sizeof *board) ? MAP_FAILED : mmap(NULL, sizeof *board, protection, MAP_SHARED, file, 0);
    close(file);
    return board;
}

int ncclCommInitRank(Group **made, int size, UniqueId id, int rank) {
    int is_shared = size > 1 && setting("STAND_IN_COMPUTES");
    if (is_shared && size > MOST_RUNNING_RANKS) return INVALID_ARGUMENT;
    Group *group = *made = malloc(sizeof *group);
    *group = (Group){size, rank, current_gpu(), .id = id, .board = is_shared ? open_board(&id) : NULL};
    if (group->board == MAP_FAILED) return SYSTEM_ERROR;
    if (!stand_in_groups++) charge(group->gpu, setting("STAND_IN_NCCL_BYTES"));
    meet(group);
    return SUCCESS;
}
ALSO_NAMED(ncclCommInitRankConfig, ncclCommInitRank);

int ncclCommInitRankScalable(Group **made, int size, int rank, int id_count, UniqueId *ids) {
    return ncclCommInitRank(made, size, *ids, rank);
}

/* For DataParallel, whose one thread speaks for every GPU. */
int ncclCommInitAll(Group **made, int count) {
    for (int rank = 0; rank < count; rank++) ncclCommInitRank(made + rank, 1, (UniqueId){0}, 0);
    return SUCCESS;
}

/* As in NCCL, a group ends only when all of its ranks end it. */
int ncclCommDestroy(Group *group) {
    meet(group);
    return SUCCESS;
}

int ncclCommGetAsyncError(Group *group, int *error) { return *error = SUCCESS; }
int ncclCommCount(Group *group, int *size) { return *size = group->size, SUCCESS; }
int ncclCommUserRank(Group *group, int *rank) { return *rank = group->rank, SUCCESS; }

/* Sizes and pickled objects travel as integers, and a script reads those. */
static int is_real(size_t size, int type) { return is_copied(size) || (type < HALF && size <= COPIED_INTEGER_BYTES); }

static int offer(Group *group, const void *data, size_t size) {
    if (!group->board) return SUCCESS;
    if (size > sizeof group->board->offers->data) return INVALID_ARGUMENT;
    meet(group); /* Nobody is still reading the last offers. */
    if (data) memcpy(group->board->offers[group->rank].data, data, size);
    meet(group);
    return SUCCESS;
}

static const char *offered(const Group *group, int rank, const void *ours) {
    return group->board ? group->board->offers[rank].data : ours;
}

static long double read_number(const char *at, int type) {
    switch (type) {
        case INT8: return *(int8_t *)at;
        case INT32: return *(int32_t *)at;
        case UINT32: return *(uint32_t *)at;
        case INT64: case UINT64: return *(int64_t *)at;
        case FLOAT: return *(float *)at;
        case DOUBLE: return *(double *)at;
        case BFLOAT: return (union { uint32_t bits; float number; }){(uint32_t)*(uint16_t *)at << 16}.number;
        case HALF: {
            int bits = *(uint16_t *)at, exponent = bits >> 10 & 31, fraction = bits & 1023;
            float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
            return (bits >> 15 ? -1 : 1) * (exponent < 31 ? size : fraction ? NAN : INFINITY);
        }
        default: return *(uint8_t *)at;
    }
}

static void write_number(char *at, int type, long double number) {
    switch (type) {
        case INT32: case UINT32: *(int32_t *)at = (int64_t)number; break;
        case INT64: case UINT64: *(int64_t *)at = number; break;
        case FLOAT: *(float *)at = number; break;
        case DOUBLE: *(double *)at = number; break;
        case BFLOAT: *(uint16_t *)at = ((union { float number; uint32_t bits; }){number}.bits + 0x8000) >> 16; break;
        case HALF: {
            float size = fabsl(number);
            int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
            int bits = isnan(size) ? 0x7e00 : size >= 65520 ? 0x7c00 : ((exponent + 14) << 10) + lrintf(ldexpf(size, 10 - exponent));
            *(uint16_t *)at = (number < 0) << 15 | bits;
            break;
        }
        default: *(uint8_t *)at = (int64_t)number;
    }
}

/* Combines `count` numbers of every rank's `total`, from the one at `first` on. */
static int reduce(Group *group, const void *from, char *to, size_t total, size_t first, size_t count, int type, int how) {
    int width = widths[type];
    if (!is_real(total * width, type)) return stand_in_launch();
    if (offer(group, from, total * width)) return INVALID_ARGUMENT;
    for (size_t index = 0; to && index < count; index++) {
        size_t offset = (first + index) * width;
        long double result = read_number(offered(group, 0, from) + offset, type);
        for (int rank = 1; rank < group->size; rank++) {
            long double other = read_number(offered(group, rank, from) + offset, type);
            result = how == PRODUCT ? result * other
                   : how == MAXIMUM ? fmaxl(result, other)
                   : how == MINIMUM ? fminl(result, other)
                                    : result + other;
        }
        write_number(to + index * width, type, how == AVERAGE ? result / group->size : result);
    }
    return stand_in_launch();
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int how, Group *group) {
    return reduce(group, from, to, count, 0, count, type, how);
}

int ncclReduce(const void *from, void *to, size_t count, int type, int how, int root, Group *group) {
    return reduce(group, from, root == group->rank ? to : NULL, count, 0, count, type, how);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int how, Group *group) {
    return reduce(group, from, to, count * group->size, count * group->rank, count, type, how);
}

/* Each rank's `size` bytes from `offset` on, one after another. */
static int collect(Group *group, const void *from, char *to, size_t total, size_t offset, size_t size, int type) {
    if (!is_real(size, type)) return stand_in_launch();
    if (offer(group, from, total)) return INVALID_ARGUMENT;
    for (int rank = 0; to && rank < group->size; rank++) memmove(to + rank * size, offered(group, rank, from) + offset, size);
    return stand_in_launch();
}

int ncclAllGather(const void *from, void *to, size_t count, int type, Group *group) {
    return collect(group, from, to, count * widths[type], 0, count * widths[type], type);
}

int ncclGather(const void *from, void *to, size_t count, int type, int root, Group *group) {
    return ncclAllGather(from, root == group->rank ? to : NULL, count, type, group);
}

int ncclAlltoAll(const void *from, void *to, size_t count, int type, Group *group) {
    size_t size = count * widths[type];
    return collect(group, from, to, size * group->size, size * group->rank, size, type);
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Group *group) {
    size_t size = count * widths[type];
    if (!is_real(size, type)) return stand_in_launch();
    if (offer(group, root == group->rank ? from : NULL, size)) return INVALID_ARGUMENT;
    if (offered(group, root, from)) memmove(to, offered(group, root, from), size);
    return stand_in_launch();
}

int ncclBcast(void *data, size_t count, int type, int root, Group *group) {
    return ncclBroadcast(data, data, count, type, root, group);
}

int ncclSend(const void *from, size_t count, int type, int peer, Group *group) {
    size_t size = group->last_sent_size = count * widths[type];
    group->last_sent = from;
    if (group->board) {
        Box *box = &group->board->letters[group->rank][peer];
        if (size > sizeof box->data) return INVALID_ARGUMENT;
        while (box->is_full) usleep(100);
        memcpy(box->data, from, size);
        __sync_fetch_and_add(&box->is_full, 1);
    }
    return stand_in_launch();
}

int ncclRecv(void *to, size_t count, int type, int peer, Group *group) {
    size_t size = count * widths[type];
    if (group->board) {
        Box *box = &group->board->letters[peer][group->rank];
        while (!box->is_full) usleep(100);
        memcpy(to, box->data, size);
        __sync_fetch_and_sub(&box->is_full, 1);
    } else if (size == group->last_sent_size && is_real(size, type)) {
        memmove(to, group->last_sent, size);
    }
    return stand_in_launch();
}

int ncclCommSplit(Group *parent, int colour, int key, Group **made) {
    int ours[2] = {colour, key}, size = 0, rank = 0;
    offer(parent, ours, sizeof ours);
    for (int other = 0; other < parent->size; other++) {
        const int *theirs = (const int *)offered(parent, other, ours);
        size += theirs[0] == colour;
        rank += theirs[0] == colour && (theirs[1] < key || (theirs[1] == key && other < parent->rank));
    }
    UniqueId id = {0};
    snprintf(id.bytes, sizeof id, "%.90s-%ld-%d", parent->id.bytes, parent->splits++, colour);
    *made = NULL;
    return colour < 0 ? SUCCESS : ncclCommInitRank(made, size, id, rank);
}
