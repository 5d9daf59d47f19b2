// Threads and working memory for kernels. The threads belong to the OpenMP runtime that PyTorch has
// loaded, because a second spinning pool on the same cores would slow both.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stapes {

// Borrows the runtime that the already loaded `library` links to. Without one, kernels run on one thread.
bool share_threads_with(const char* library);

int64_t thread_count();

// Runs task(context, i) for i in [0, count), handing the next i to whichever thread is free.
// An exception in a task is rethrown here.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

template <class Task>
void parallel_for(int64_t count, const Task& task) {
  run_tasks(count, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// For processes that share `counters`: sets `own` to `turn`, and returns once all have reached it. What each
// wrote before is then visible to all.
void meet(int64_t* counters, int64_t count, int64_t stride, int64_t own, int64_t turn);

// Each thread keeps one buffer for a whole kernel call and one for the task that it is running.
enum class Lifetime { call, task };

// 64-byte aligned, with undefined contents, valid until this thread asks again with the same lifetime.
void* scratch(Lifetime lifetime, size_t bytes);

}  // namespace stapes
