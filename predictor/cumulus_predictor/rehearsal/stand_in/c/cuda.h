/* What the parts of the stand-in for CUDA share. No header of NVIDIA's is needed: arguments that go unread are left out. */
#pragma once
#include "machine.h"

INTERNAL void *new_handle(void);
/* The machine's number for a device of this process's, or -1. */
INTERNAL int gpu_of(int device);
/* The same for this thread's device, where the process has a context from then on. */
INTERNAL int current_gpu(void);
INTERNAL int current_device(void);
INTERNAL void charge(int gpu, long size);
/* Whether so many bytes are really copied. Larger copies are skipped, so that weights cost no RAM. */
INTERNAL int is_copied(size_t size);
INTERNAL uint64_t kernels_queued(void);
int stand_in_launch(void);

#define CREATES(name) int name(void **handle) { *handle = new_handle(); return SUCCESS; }
