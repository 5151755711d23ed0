/* The pretend machine: its GPUs as the STAND_IN_ variables describe them, and who holds how much of each. */
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define INTERNAL __attribute__((visibility("hidden")))
/* CUDA's releases give one function several names. */
#define ALSO_NAMED(name, function) extern __typeof__(function) name __attribute__((alias(#function)))
#define UUID_PREFIX "GPU-00000000-0000-0000-0000-"

enum { MOST_GPUS = 1024, MOST_PROCESSES = 256 };
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_READY = 600 };

typedef struct {
    int pid;
    size_t bytes[MOST_GPUS];
} Holder;

INTERNAL long setting(const char *name);
INTERNAL const char *gpu_name(void);
INTERNAL int gpu_count(void);
/* Fills `gpus` with the machine's number for each GPU that CUDA_VISIBLE_DEVICES shows, and returns how many. */
INTERNAL int visible_gpus(int *gpus);

/* One entry for each process, in a file that all of the machine's processes map. */
INTERNAL Holder *holders(void);
INTERNAL Holder *this_holder(void);
INTERNAL int is_alive(const Holder *holder);
INTERNAL size_t used_bytes(int gpu);
