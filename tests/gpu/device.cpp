// A stand-in for a GPU: a process that owns "device memory" and runs launches, for fake_cuda.py.
// It is built with sanitizers, so a stray or misaligned access ends it.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "shim.h"

// The sanitizers do not follow a jump from one stack to another.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), noinline))

using Word = long long;
enum Request { ALLOCATE, FREE, WRITE, READ, FIND, LAUNCH, MAP };
constexpr int THREADS = 256, STACK = 1 << 17;

Index threadIdx, blockIdx;

// Each of a block's threads is a fiber, which runs until it meets a barrier or ends.
static void *scheduler[5], *fibers[THREADS][5];
static bool ended[THREADS];
static void* kernel;
static struct Parcel { Word words[500]; } parcel;
static Word message[512], message_size;

UNCHECKED static void jump(void** to) { __builtin_longjmp(to, 1); }

UNCHECKED static void trade(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void __syncthreads() { trade(fibers[threadIdx.x], scheduler); }

static void fiber() {
  for (;;) {
    __syncthreads();
    if (message_size == 3 * sizeof(Word)) {
      reinterpret_cast<void (*)(Word, Word, Word)>(kernel)(message[0], message[1], message[2]);
    } else {
      reinterpret_cast<void (*)(Word, Word, Parcel)>(kernel)(message[0], message[1], parcel);
    }
    ended[threadIdx.x] = true;
  }
}

UNCHECKED static void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = STACK;
  context.uc_stack.ss_sp =
      mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Threads and blocks take their turns in an order that changes, as nothing may depend on it.
static void launch(Word first_block, Word blocks) {
  static unsigned turn;
  memcpy(&parcel, message + 2, sizeof parcel);
  const bool backwards = rand() % 2;
  for (Word block = first_block; block < blocks; ++block) {
    blockIdx.x = backwards ? first_block + blocks - 1 - block : block;
    memset(ended, 0, sizeof ended);
    for (int finished = 0; finished < THREADS;) {
      const unsigned mask = ++turn * 151;
      for (unsigned i = 0; i < THREADS; ++i) {
        threadIdx.x = (i ^ mask) % THREADS;
        trade(scheduler, fibers[threadIdx.x]);
        finished += ended[threadIdx.x];
      }
      if (finished % THREADS) {
        fprintf(stderr, "Only some threads of block %u reached a barrier.\n", blockIdx.x);
        abort();
      }
    }
  }
}

int main() {
  for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) start_fiber();
  struct { Word request, address, size, first, count; } head;
  while (fread(&head, sizeof head, 1, stdin)) {
    void *address = reinterpret_cast<void*>(head.address), *reply = nullptr;
    const char* text = reinterpret_cast<char*>(message);
    if (head.request >= FIND) message_size = fread(message, 1, head.size, stdin);
    switch (head.request) {
      case ALLOCATE:  // As NaN, and with nothing to spare, so that misuse shows.
        if (!posix_memalign(&reply, 256, head.size)) memset(reply, 0xFF, head.size);
        break;
      case FREE: free(address); break;
      case WRITE: if (head.size && !fread(address, head.size, 1, stdin)) abort(); break;
      case READ: fwrite(address, 1, head.size, stdout); break;
      case FIND: reply = dlsym(dlopen(text, RTLD_NOW), text + strlen(text) + 1); break;
      case LAUNCH: kernel = address, launch(head.first, head.count); break;
      case MAP:
        const int file = open(text, O_RDWR);
        reply = mmap(nullptr, head.count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    fwrite(&reply, sizeof reply, 1, stdout);
    fflush(stdout);
  }
}
