// Calls of kernels that are recorded once and then replayed without Python, as CUDA graphs are.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <vector>

namespace stapes {

namespace nb = nanobind;

struct Recording {
  std::vector<std::function<void()>> calls;
  std::vector<nb::object> arrays;  // those that the calls point into
};

// What the calling thread records into, if anything.
inline thread_local Recording* current_recording = nullptr;

// Calls `function`, whose kernels are noted in `recording` and not run.
inline nb::object record(Recording& recording, nb::callable function) {
  struct Stop {
    ~Stop() { current_recording = nullptr; }
  } stop;
  current_recording = &recording;
  return function();
}

inline void replay(const Recording& recording) {
  nb::gil_scoped_release unlocked;
  for (const auto& call : recording.calls) call();
}

// Runs a kernel without the interpreter lock, or records the call.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, const Arguments&... arguments) {
  if (current_recording) return current_recording->calls.push_back([=] { kernel(arguments...); });
  nb::gil_scoped_release unlocked;
  kernel(arguments...);
}

// The same for a check of the arrays' contents, which is too short to give up the lock for.
template <class Check, class... Arguments>
void launch_check(Check check, const Arguments&... arguments) {
  current_recording ? launch(check, arguments...) : check(arguments...);
}

}  // namespace stapes
