// The state that the stand-in's driver and runtime share: two H100s that run nothing.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum { DEVICES = 2, PROCESSORS = 132, SHARED_MEMORY = 232448, DRIVER_VERSION = 13000 };

// The device whose context is current, or -1: a new thread has none.
extern _Thread_local int current_context;
extern _Atomic(void*) capturing_stream;
extern atomic_long native_launches;

// A stream's handle names its device, so that a launch on another device's stream can be refused.
static inline void* stream_handle(int device, long serial) { return (void*)(serial << 8 | device); }
static inline int stream_device(void* stream) { return (int)((uintptr_t)stream & 0xff); }
