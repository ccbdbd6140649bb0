// What the two ends share. Both map the tensors' memory at one address, and lay structs out alike,
// so a kernel's arguments cross as plain bytes.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>

#include "common/backend.h"

inline constexpr size_t kArenaBytes = size_t{16} << 30;

struct Request {
  size_t entry;  // Its place in Backend.
  int threads;
  alignas(16) char arguments[2048];
};

struct Reply {
  char error[256];
};

inline char* map_arena(int file) {
  void* const address = reinterpret_cast<void*>(uintptr_t{0x200000000000});
  if (mmap(address, kArenaBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) {
    throw std::runtime_error("cannot map the shared memory");
  }
  return static_cast<char*>(address);
}

// A message is smaller than a pipe's buffer, so it arrives whole.
template <class Message>
bool send_message(int pipe, const Message& message) {
  return write(pipe, &message, sizeof message) == sizeof message;
}

template <class Message>
bool receive_message(int pipe, Message& message) {
  return read(pipe, &message, sizeof message) == sizeof message;
}
