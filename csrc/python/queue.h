// Kernels that wait in a queue and then run back to back, as on a GPU's stream.
//
// In a decoding step, each kernel streams its weights through the processor's caches, so that the Python
// after it starts cold, and meanwhile the other threads fall asleep. With all the Python first, neither
// happens.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

namespace stapes {

namespace nb = nanobind;

struct Queue {
  std::vector<std::function<void()>> calls;
  std::vector<nb::object> arrays;  // those that the calls point into
};

// The calling thread's, if it has opened one.
inline thread_local Queue* current_queue = nullptr;

inline void open_queue() {
  if (current_queue) throw std::logic_error("a queue is open already");
  current_queue = new Queue;
}

inline void close_queue(bool run) {
  const std::unique_ptr<Queue> queue(current_queue);
  current_queue = nullptr;
  if (!queue || !run) return;
  nb::gil_scoped_release unlocked;
  for (const auto& call : queue->calls) call();
}

// Runs a kernel without the interpreter lock, now or when the queue is closed.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, const Arguments&... arguments) {
  if (current_queue) return current_queue->calls.push_back([=] { kernel(arguments...); });
  nb::gil_scoped_release unlocked;
  kernel(arguments...);
}

}  // namespace stapes
