// The extension: checks buffers, shares out the columns, and calls one instruction set's kernels.
#include <pybind11/stl.h>

#include <cmath>
#include <functional>
#include <set>
#include <vector>

#include "buffers.h"
#include "threads.h"

namespace py = pybind11;

namespace lrsfn {
namespace {

// Those that this processor runs, best first.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    usable.emplace_back("avx512", &avx512_kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    usable.emplace_back("avx2", &avx2_kernels);
  }
#endif
  usable.emplace_back("baseline", &baseline_kernels);
  return usable;
}

void mirror_lower_triangle(Index n, double* matrix) {
  for (Index i = 0; i < n; ++i) {
    for (Index j = 0; j < i; ++j) matrix[j * n + i] = matrix[i * n + j];
  }
}

class OwnedStaircase {
 public:
  OwnedStaircase(Index n, const double* matrix, Type type) {
    std::vector<bool> seen(n);
    for (Index i = 0; i <= n; ++i) {
      for (Index j = 0; j < n; ++j) {
        if (!seen[j] && (i == n || matrix[i * n + j] != 0)) seen[j] = true, sources_.push_back(j);
      }
      widths_.push_back(sources_.size());
    }
    for (Index i = 0; i < n; ++i) {
      for (Index j : sources_) wide_.push_back(matrix[i * n + j]);
    }
    if (type != Type::kFloat64) narrow_.assign(wide_.begin(), wide_.end());
  }

  Staircase view() const {
    const void* matrix = narrow_.empty() ? static_cast<const void*>(wide_.data()) : narrow_.data();
    return {matrix, sources_.data(), widths_.data()};
  }

 private:
  std::vector<Index> sources_, widths_;
  std::vector<double> wide_;
  std::vector<float> narrow_;
};

class Engine {
 public:
  using Capsule = py::handle;

  Engine(const std::string& instruction_set, const std::string& torch_library)
      : threads_(torch_library) {
    for (const auto& [name, kernels] : usable_kernels()) {
      if (name == instruction_set) kernels_ = kernels;
    }
    require(kernels_, instruction_set.c_str(), "is not an instruction set of this processor");
  }

  void fill_probes(Capsule rows, Capsule key, Index first_row) const {
    const Block block = Buffer(rows, "rows").block();
    const auto* words = static_cast<const std::int64_t*>(Buffer(key, "key").flat(Type::kInt64, 2));
    py::gil_scoped_release unlocked;
    threads_.run(Segments(block.columns, block.rows),
                 [&](Index, Range range) { kernels_->fill_probes(block, range, words, first_row); });
  }

  void row_peaks(Capsule rows, Capsule out) const {
    const Block block = Buffer(rows, "block").block();
    reduce(
        block.columns, 16 * block.rows, block.rows, Buffer(out, "out").doubles(block.rows),
        [&](Range range, double* peaks) { kernels_->row_peaks(block, range, peaks); },
        [](double a, double b) { return std::max(a, b); });
  }

  void gram(Capsule rows, Capsule row_scales, bool wide, Capsule out) const {
    const Buffer buffer(rows, "block");
    const Block block = buffer.block();
    const Index n = buffer.rank();
    const double* scales = Buffer(row_scales, "scales").doubles(n);
    reduce_gram(block, out, [&](Range range, double* sums) {
      kernels_->gram(block, range, scales, wide, sums, scratch(n * kTile));
    });
  }

  void transform(Capsule rows, Capsule matrix, Capsule row_scales, Capsule out) const {
    const Buffer buffer(rows, "block");
    const Block block = buffer.block();
    const Index n = buffer.rank();
    const double* scales = Buffer(row_scales, "scales").doubles(n);
    const OwnedStaircase stairs(n, Buffer(matrix, "matrix").doubles(n * n), block.type);
    reduce_gram(block, out, [&](Range range, double* sums) {
      kernels_->transform(block, range, stairs.view(), scales, sums, scratch(n * kTile));
    });
  }

  void project(Capsule basis, Capsule rows, Capsule out) const {
    const Block block = Buffer(basis, "block").block(), vectors = Buffer(rows, "rows").block();
    Index count;
    require(!__builtin_mul_overflow(block.rows, vectors.rows, &count), "out", "is too large");
    overlaps(block, vectors, Buffer(out, "out").doubles(count));
  }

  double dot(Capsule left, Capsule right) const {
    double product;
    overlaps(Buffer(left, "left").row(), Buffer(right, "right").row(), &product);
    return product;
  }

  void correct(Capsule vector, double keep, Capsule right_rows, Capsule shift, Capsule matrix,
               bool transposed, Capsule left_rows, Capsule out_weights, Capsule out) const {
    const Block right = Buffer(right_rows, "right").block(), left = Buffer(left_rows, "left").block();
    const Block row = Buffer(vector, "vector").row();
    const Index n = right.rows;
    require(left.rows == n && left.columns == right.columns && left.type == right.type, "left",
            "must have the shape and dtype of right");
    double* weights = Buffer(out_weights, "weights").doubles(n);
    const double* added = shift.is_none() ? nullptr : Buffer(shift, "shift").doubles(n);
    const Target target{Buffer(out, "out").flat(row.type, row.columns), row.type, {0, row.columns}, 0, 1};
    const Buffer small(matrix, "core");
    const bool diagonal = small.size() == n;
    const Block core = diagonal ? Block{small.doubles(n), Type::kFloat64, n, n, 0} : small.block();
    require(core.type == Type::kFloat64 && core.rows == n && core.columns == n, "core",
            "must be float64, with a row for each of right's");

    std::vector<double> sums(n + 1);
    overlaps(right, row, sums.data());
    for (Index i = 0; i < n; ++i) sums[i] = keep * sums[i] + (added ? added[i] : 0);
    // The small product is itself a combination of a block's rows, or a projection on them.
    const Target small_target{weights, Type::kFloat64, {0, n}, 0, 1};
    std::fill_n(weights, n, 0);
    if (diagonal) {
      std::transform(&sums[0], &sums[n], static_cast<double*>(core.data), weights, std::multiplies());
    } else if (transposed) {
      kernels_->update({core, sums.data(), sums.data(), nullptr, &small_target, 1}, {0, n});
    } else {
      kernels_->project(core, {sums.data(), Type::kFloat64, 1, n, 0}, {0, n}, weights);
    }
    std::transform(weights, weights + n, sums.begin(), std::negate());
    sums[n] = keep;
    write({left, sums.data(), row.data, nullptr, &target, 1});
  }

  void whiten(Capsule gram, double floor, double cutoff, Capsule out) const {
    const Buffer matrix(gram, "gram");
    const Index n = matrix.rank();
    kernels_->whiten(n, matrix.doubles(n * n), floor, cutoff, Buffer(out, "out").doubles(n * n),
                     scratch(3 * n * n));
  }

  void eigh(Capsule small, Capsule values, Capsule vectors) const {
    const Buffer matrix(small, "small");
    const Index n = matrix.rank();
    kernels_->eigh(n, matrix.doubles(n * n), Buffer(values, "values").doubles(n),
                   Buffer(vectors, "vectors").doubles(n * n), scratch(3 * n * n));
  }

  void spectrum(Capsule gram, Capsule compressed, Capsule rule, double null_direction, bool complete,
                Capsule values, Capsule rotation, Capsule core, Capsule scalars) const {
    const Buffer matrix(gram, "gram");
    const Index n = matrix.rank();
    kernels_->spectrum(n, matrix.doubles(n * n), Buffer(compressed, "compressed").doubles(n * n),
                       Buffer(rule, "rule").doubles(3), null_direction, complete,
                       Buffer(values, "values").doubles(n),
                       Buffer(rotation, "rotation").doubles(n * n),
                       Buffer(core, "core").doubles(n * n), Buffer(scalars, "scalars").doubles(2),
                       scratch(3 * n * n));
  }

  void update(const py::tuple& weights, Capsule target_rates, Capsule rows, Capsule coefficients,
              Capsule vector, Capsule scale, Capsule enabled) const {
    const Block block = Buffer(rows, "block").block();
    const double* rates = Buffer(target_rates, "rates").doubles(2 * weights.size());
    std::vector<Target> targets;
    Index columns = 0;
    for (Capsule capsule : weights) {
      const Buffer target(capsule, "target");
      require(target.type() <= Type::kFloat64, "target", "must have a floating dtype");
      targets.push_back({target.flat(target.type(), target.size()), target.type(),
                         {columns, columns + target.size()}, rates[0], rates[1]});
      columns += target.size();
      rates += 2;
    }
    require(columns == block.columns, "targets", "must have as many elements as a row of the block");
    const Type type = arithmetic_type(block.type);
    const Update job{block,
                     Buffer(coefficients, "coefficients").doubles(block.rows + 1),
                     Buffer(vector, "vector").flat(type, columns),
                     scale.is_none() ? nullptr : Buffer(scale, "scale").flat(type, columns),
                     targets.data(),
                     static_cast<Index>(targets.size())};
    if (is_enabled(enabled)) write(job);
  }

  void adam(Capsule gradient, Capsule first, Capsule second, Capsule count,
            const std::vector<Index>& sizes, const py::tuple& factors,
            const std::set<Index>& skipped, double beta1, double beta2, double eps,
            Capsule enabled) const {
    const Buffer vector(gradient, "gradient");
    const Type type = arithmetic_type(vector.type());
    require(sizes.size() == factors.size(), "factors", "must match the sizes");
    float* steps = static_cast<float*>(Buffer(count, "count").flat(Type::kFloat32, sizes.size()));
    std::vector<Piece> pieces;
    Index columns = 0, index = 0;
    for (Capsule capsule : factors) {
      const Index size = sizes[index];
      const Block factor =
          capsule.is_none() ? Block{nullptr, type, 0, 1, 0} : Buffer(capsule, "factor").block();
      require(size >= 0 && size <= vector.size() - columns, "sizes", "must fit the gradient");
      require(arithmetic_type(factor.type) == type, "factor", "has the wrong dtype");
      require(factor.rows <= kMaxRank && factor.columns > 0 && size % factor.columns == 0, "factor",
              "must have at most 512 rows, whose length divides its piece");
      auto unbias = [&](double beta) { return 1 / (1 - std::pow(beta, steps[index] + 1)); };
      if (!skipped.count(index)) {
        pieces.push_back({{columns, columns + size}, factor, unbias(beta1), unbias(beta2)});
      }
      columns += size, ++index;
    }
    Adam job{vector.flat(type, columns), Buffer(first, "first").flat(type, columns),
             Buffer(second, "second").flat(type, columns), beta1, beta2, eps, pieces.data(),
             static_cast<Index>(pieces.size())};
    if (!is_enabled(enabled)) return;
    while (index--) steps[index] += !skipped.count(index);
    py::gil_scoped_release unlocked;
    threads_.run(Segments(columns, 16), [&](Index, Range range) { kernels_->adam(job, range); });
  }

 private:
  static bool is_enabled(Capsule flag) {
    return flag.is_none() || *static_cast<char*>(Buffer(flag, "enabled").flat(Type::kBool, 1));
  }

  void overlaps(Block block, Block vectors, double* out) const {
    require(vectors.type == arithmetic_type(block.type), "rows", "has the wrong dtype");
    require(vectors.columns == block.columns, "rows", "must be as long as the block's rows");
    const Index count = block.rows * vectors.rows;
    reduce(block.columns, 2 * count, count, out,
           [&](Range range, double* sums) { kernels_->project(block, vectors, range, sums); });
  }

  void write(const Update& job) const {
    py::gil_scoped_release unlocked;
    threads_.run(Segments(job.block.columns, job.block.rows + 2),
                 [&](Index, Range range) { kernels_->update(job, range); });
  }

  // Each segment fills `count` results of its own, which are then merged in segment order.
  template <class Body, class Merge = std::plus<>>
  void reduce(Index columns, Index cost, Index count, double* out, Body body, Merge merge = {}) const {
    py::gil_scoped_release unlocked;
    const Segments segments(columns, cost, count);
    const Index stride = count + 8;  // keeps two threads off one cache line
    std::vector<double> partial(segments.count() * stride);
    threads_.run(segments, [&](Index i, Range range) { body(range, &partial[i * stride]); });
    std::copy_n(partial.begin(), count, out);
    for (Index i = 1; i < segments.count(); ++i) {
      std::transform(out, out + count, &partial[i * stride], out, merge);
    }
  }

  template <class Body>
  void reduce_gram(Block block, Capsule out, Body body) const {
    const Index count = block.rows * block.rows;
    double* gram = Buffer(out, "out").doubles(count);
    reduce(block.columns, count, count, gram, body);
    mirror_lower_triangle(block.rows, gram);
  }

  Threads threads_;
  const Kernels* kernels_ = nullptr;
};

}  // namespace
}  // namespace lrsfn

PYBIND11_MODULE(_lrsfn_cpp, module) {
  using lrsfn::Engine;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& entry : lrsfn::usable_kernels()) names.push_back(entry.first);
    return names;
  });
  py::class_<Engine>(module, "Engine")
      .def(py::init<const std::string&, const std::string&>())
      .def("fill_probes", &Engine::fill_probes)
      .def("row_peaks", &Engine::row_peaks)
      .def("gram", &Engine::gram)
      .def("transform", &Engine::transform)
      .def("project", &Engine::project)
      .def("dot", &Engine::dot)
      .def("correct", &Engine::correct)
      .def("whiten", &Engine::whiten)
      .def("eigh", &Engine::eigh)
      .def("spectrum", &Engine::spectrum)
      .def("update", &Engine::update)
      .def("adam", &Engine::adam);
}
