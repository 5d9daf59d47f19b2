#include "parallel.h"

#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>

namespace stapes {
namespace {

// GNU's entry point, which LLVM's and Intel's runtimes also export on Linux.
void (*gomp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
// LLVM's own, the only one on macOS.
void (*kmpc_fork_call)(void*, int32_t, void (*)(int32_t*, int32_t*, void*), ...) = nullptr;
int (*omp_get_max_threads)() = nullptr;

struct Job {
  int64_t count;
  void (*task)(const void*, int64_t);
  const void* context;
  alignas(64) std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

void work(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  try {
    for (int64_t i; (i = job.next.fetch_add(1, std::memory_order_relaxed)) < job.count;)
      job.task(job.context, i);
  } catch (...) {
    if (!job.failed.exchange(true)) job.failure = std::current_exception();
  }
}

struct Buffer {
  void* data = nullptr;
  size_t size = 0;
  ~Buffer() { std::free(data); }
};

template <class Function>
void look_up(void* library, const char* name, Function& function) {
  // A runtime that was preloaded, such as Intel's, takes PyTorch's calls, so it must get ours too.
  void* preloaded = dlsym(RTLD_DEFAULT, name);
  function = reinterpret_cast<Function>(preloaded ? preloaded : dlsym(library, name));
}

}  // namespace

bool share_threads_with(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return false;
  look_up(handle, "GOMP_parallel", gomp_parallel);
  look_up(handle, "__kmpc_fork_call", kmpc_fork_call);
  if (gomp_parallel || kmpc_fork_call) look_up(handle, "omp_get_max_threads", omp_get_max_threads);
  return omp_get_max_threads != nullptr;
}

int64_t thread_count() { return omp_get_max_threads ? omp_get_max_threads() : 1; }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  Job job{count, task, context};
  if (count <= 1 || thread_count() == 1) {
    work(&job);
  } else if (gomp_parallel) {
    gomp_parallel(work, &job, 0, 0);
  } else {
    static struct {
      int32_t reserved = 0, flags = 2, unused[2] = {};
      const char* source = ";stapes;run_tasks;0;0;;";
    } location;
    kmpc_fork_call(&location, 1, [](int32_t*, int32_t*, void* shared) { work(shared); }, &job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

void meet(int64_t* counters, int64_t count, int64_t stride, int64_t own, int64_t turn) {
  using namespace std::chrono;
  __atomic_store_n(counters + own * stride, turn, __ATOMIC_RELEASE);
  const auto long_wait = steady_clock::now() + milliseconds(5);
  for (int64_t other = 0; other < count; ++other) {
    while (__atomic_load_n(counters + other * stride, __ATOMIC_ACQUIRE) < turn) {
      // Waking from a sleep takes longer than most waits. Yielding serves ranks that share a core.
      if (steady_clock::now() < long_wait)
        std::this_thread::yield();
      else
        std::this_thread::sleep_for(microseconds(100));
    }
  }
}

void* scratch(Lifetime lifetime, size_t bytes) {
  thread_local Buffer buffers[2];
  Buffer& buffer = buffers[static_cast<int>(lifetime)];
  if (buffer.size < bytes) {
    const size_t size = (bytes + 63) / 64 * 64;
    void* grown = std::aligned_alloc(64, size);
    if (!grown) throw std::bad_alloc();
    std::free(buffer.data);
    buffer.data = grown;
    buffer.size = size;
  }
  return buffer.data;
}

}  // namespace stapes
