// Work is cut into segments by shape alone and run on torch's own threads, so results do not
// depend on the thread count and no second OpenMP runtime is loaded.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace lrsfn {

// This thread's buffer of at least `count` doubles, on a cache line.
inline double* scratch(Index count) {
  struct alignas(64) Line {
    double values[8];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local Index capacity = 0;
  if (count >= capacity) {
    lines.reset(new Line[count / 8 + 1]);
    capacity = count + 1;
  }
  return lines[0].values;
}

class Segments {
 public:
  // `cost` is the multiply-adds for one column, `results` the doubles that each segment returns.
  Segments(Index columns, Index cost, Index results = 0) : columns_(columns) {
    constexpr Index kWorthAThread = 1 << 16, kMostSegments = 256, kMostResults = 1 << 22;
    constexpr Index kWorthHalving = 1 << 20;
    const Index tiles = (columns + kTile - 1) / kTile;
    // Results are zeroed and summed by one thread, so a segment must do far more than that.
    const Index least_work = std::max(kWorthAThread, 2 * kTile * results);
    const Index most = std::min({tiles, kMostSegments, columns * cost / least_work,
                                 kMostResults / std::max<Index>(results, 1)});
    // A power of two shares out evenly on most machines.
    while (count_ * 2 <= most) count_ *= 2;
    // A short, tall reduction is still worth halving.
    if (count_ == 1 && results > 0 && columns >= 256 && columns * cost >= kWorthHalving) {
      count_ = 2, unit_ = 64;
    }
  }

  Index count() const { return count_; }
  Range operator[](Index segment) const { return {edge(segment), edge(segment + 1)}; }

 private:
  Index edge(Index segment) const {
    return std::min(columns_, (columns_ + unit_ - 1) / unit_ * segment / count_ * unit_);
  }
  Index columns_, count_ = 1, unit_ = kTile;
};

class Threads {
 public:
  explicit Threads(const std::string& torch_library) {
    void* library = dlopen(torch_library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library) parallel_for_ = reinterpret_cast<ParallelFor>(dlsym(library, "torch_parallel_for"));
    if (!parallel_for_) throw std::runtime_error("torch_parallel_for is not in " + torch_library);
  }

  // Calls body(segment, its columns) once for each segment.
  template <class Body>
  void run(const Segments& segments, Body body) const {
    if (segments.count() == 1) return body(0, segments[0]);
    std::atomic<Index> next = 0;
    auto work = [&] {
      for (Index i; (i = next++) < segments.count();) body(i, segments[i]);
    };
    auto callback = [](Index, Index, void* context) { (*static_cast<decltype(work)*>(context))(); };
    // torch turns an exception into a status, and only `scratch` can throw.
    if (parallel_for_(0, segments.count(), 1, callback, &work) != 0) throw std::bad_alloc();
  }

 private:
  using ParallelFor = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);
  ParallelFor parallel_for_ = nullptr;
};

}  // namespace lrsfn
